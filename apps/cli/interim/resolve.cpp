#include "hub/resolve.h"

#include "base/error.h"

namespace quern::hub {

std::filesystem::path pull(std::string_view, const Options&) { fail("there is no cache yet"); }
std::vector<CachedModel> list() { fail("there is no cache yet"); }
uint64_t remove(std::string_view) { fail("there is no cache yet"); }
std::filesystem::path resolve(std::string_view model, const Options&) {
  require(!std::filesystem::is_directory(model), "there is no cache yet; use `quern convert`");
  return model;
}

}  // namespace quern::hub
