#include "gguf/failed_download.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace quern::gguf {

void refuse_failed_download(const Source& file) {
  require(file.size() > 0, "the file is empty; download it again");
  std::string start(std::min<uint64_t>(file.size(), 256), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.find('\0') != std::string::npos) return;
  start.erase(0, start.find_first_not_of("\xEF\xBB\xBF \t\r\n"));
  require(!start.starts_with("version https://git-lfs"),
          "this is a Git LFS pointer, not the model itself; fetch it with `git lfs pull`");
  require(!start.starts_with('<'),
          "this is an HTML page, not a model; download the file that the page links to");
  require(!start.starts_with("{\"error\""),
          "this is a server's error message, not a model; download it again");
}

}  // namespace quern::gguf
