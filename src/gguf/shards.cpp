// A split model is the files NAME-00001-of-0000N.gguf and on. The first holds the metadata.
#include <utility>

#include "base/error.h"
#include "base/report.h"
#include "gguf/file.h"

namespace quern::gguf {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxShards = 512;

struct Split {
  int number = 0;  ///< from 0
  int count = 1;
  std::optional<int> tensors;  ///< in all shards

  std::string suffix() const { return fmt::format("-{:05}-of-{:05}.gguf", number + 1, count); }
  bool operator==(const Split&) const = default;
};

struct Shard {
  File file;
  Split split;
};

Split take_split(Metadata& metadata) {
  Split split;
  // Tools that merge shards leave a count of 0.
  if (const int count = metadata.find<int>("split.count").value_or(0); count != 0) {
    split = {metadata.get<int>("split.no"), count, metadata.find<int>("split.tensors.count")};
    require(count <= kMaxShards, "the model claims {} shards; the limit is {}", count, kMaxShards);
    require(split.number >= 0 && split.number < count, "split.no is {}, but split.count is {}",
            split.number, count);
  }
  for (const char* key : {"split.no", "split.count", "split.tensors.count"}) metadata.erase(key);
  return split;
}

Shard open_shard(const fs::path& path) {
  const std::shared_ptr<const Source> source = open_source(path);
  try {
    Shard shard{.file = read(source)};
    shard.file.paths = {path};
    shard.split = take_split(shard.file.metadata);
    return shard;
  } catch (const Error& error) {
    fail("{}: {}", quote(path.native()), error.what());
  }
}

/// What the names of a shard and its siblings start with. A link may have any name.
std::string shared_prefix(const fs::path& path, const Split& split) {
  const std::string suffix = split.suffix();
  std::error_code ignored;
  for (const fs::path& candidate : {path, fs::canonical(path, ignored)}) {
    const std::string& name = candidate.native();
    if (name.ends_with(suffix)) return name.substr(0, name.size() - suffix.size());
  }
  fail("{} is shard {} of {}; to find the others, its name must end in {}", quote(path.native()),
       split.number + 1, split.count, suffix);
}

File open_sibling(const std::string& prefix, const Split& split) {
  const std::string path = prefix + split.suffix();
  std::error_code ignored;
  require(fs::exists(path, ignored), "shard {} of {} is missing: download {}", split.number + 1,
          split.count, quote(path));
  Shard shard = open_shard(path);
  require(shard.split == split, "{} is not shard {} of this model; download it again", quote(path),
          split.number + 1);
  return std::move(shard.file);
}

void join(File& whole, File part) {
  const fs::path& path = whole.paths.emplace_back(part.paths.front());
  if (whole.paths.size() == 1) whole.metadata = std::move(part.metadata);
  whole.tensors.merge(part.tensors);
  if (!part.tensors.empty()) {
    fail("{}: tensor {} is in an earlier shard too", quote(path.native()),
         quote(part.tensors.begin()->first));
  }
}

}  // namespace

File open(const fs::path& path) {
  Shard named = open_shard(path);
  const std::string prefix = named.split.count > 1 ? shared_prefix(path, named.split) : "";
  File whole;
  Split split = named.split;
  for (split.number = 0; split.number < split.count; ++split.number) {
    join(whole, split == named.split ? std::exchange(named.file, {}) : open_sibling(prefix, split));
  }
  if (split.tensors && std::cmp_not_equal(*split.tensors, whole.tensors.size())) {
    fail("{}: the shards hold {} tensors, but split.tensors.count is {}", quote(path.native()),
         whole.tensors.size(), *split.tensors);
  }
  return whole;
}

}  // namespace quern::gguf
