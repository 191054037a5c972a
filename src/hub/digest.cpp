#include "hub/digest.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/source.h"

namespace quern::hub {
namespace {

class Digest {
 public:
  explicit Digest(const EVP_MD* kind) {
    check(context_ != nullptr ? EVP_DigestInit_ex(context_.get(), kind, nullptr) : 0);
  }

  template <typename Bytes>
  void add(const Bytes& bytes) {
    check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  }

  std::string finish() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
    unsigned size = 0;
    check(EVP_DigestFinal_ex(context_.get(), bytes.data(), &size));
    return fmt::format("{:02x}", fmt::join(std::span(bytes).first(size), ""));
  }

 private:
  static void check(int result) { require(result == 1, "OpenSSL cannot compute a hash"); }

  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string short_digest(std::string_view text) {
  Digest digest(EVP_sha256());
  digest.add(text);
  return digest.finish().substr(0, 16);
}

bool matches(const std::filesystem::path& path, const RemoteFile& file, const Reporter& reporter) {
  if (std::error_code absent; std::filesystem::file_size(path, absent) != file.size) return false;
  const bool git_blob = file.hash.size() == 40;
  Digest digest(git_blob ? EVP_sha1() : EVP_sha256());
  if (git_blob) digest.add(fmt::format("blob {}", file.size) + '\0');
  const std::shared_ptr<const Source> source = open_source(path);
  const std::string what = "verifying " + file.path;
  std::vector<std::byte> piece;
  for (uint64_t done = 0; done < file.size;) {
    piece.resize(std::min<uint64_t>(file.size - done, 1 << 20));
    source->read(done, piece);
    digest.add(piece);
    done += piece.size();
    reporter.progress(what, done, file.size);
  }
  return digest.finish() == file.hash;
}

}  // namespace quern::hub
