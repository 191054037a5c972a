// A file is the length of a JSON header, the header, and the data, which the arrays must cover
// without gap or overlap.
#include "hub/safetensors.h"

#include <algorithm>

#include "base/error.h"
#include "base/report.h"
#include "gguf/failed_download.h"
#include "hub/settings.h"

namespace quern::hub::safetensors {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxShards = 512;

std::string read_header(const Source& source) {
  uint64_t bytes = 0;
  if (source.size() >= sizeof bytes) source.read(0, std::as_writable_bytes(std::span(&bytes, 1)));
  if (bytes == 0 || bytes > Settings::kMaxBytes) {
    gguf::refuse_failed_download(source);
    fail("this is not a safetensors file: it claims a header of {} bytes, not 1 to {}", bytes,
         Settings::kMaxBytes);
  }
  require(bytes <= source.size() - sizeof bytes,
          "the file is cut short within its header; download it again");
  std::string header(bytes, '\0');
  source.read(sizeof bytes, std::as_writable_bytes(std::span(header)));
  return header;
}

Array read_entry(const Settings& entry) {
  Array array{.dtype = entry.get<std::string>("dtype"),
              .shape = entry.get<std::vector<int64_t>>("shape")};
  const auto range = entry.get<std::vector<int64_t>>("data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
    entry.refuse("data_offsets", "is not a range of bytes");
  }
  array.offset = range[0];
  array.bytes = range[1] - range[0];
  uint64_t weights = 1;
  for (const int64_t extent : array.shape) {
    if (extent < 0 || __builtin_mul_overflow(weights, extent, &weights)) {
      entry.refuse("shape", "is impossible");
    }
  }
  if (const auto format = format_from_name(array.dtype); format && is_float(*format)) {
    array.format = format;
    if (weights > array.bytes || weights * info(*format).block_bytes != array.bytes) {
      entry.refuse("shape", fmt::format("does not match its {} bytes", array.bytes));
    }
  }
  return array;
}

void check_layout(const Arrays& arrays, uint64_t start, uint64_t size) {
  std::vector<const Arrays::value_type*> in_order;
  for (const auto& entry : arrays) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, [](const auto* entry) {
    return std::pair(entry->second.offset, entry->second.bytes);
  });
  uint64_t end = start;
  for (const auto* entry : in_order) {
    const auto& [name, array] = *entry;
    if (array.offset != end) {
      fail("tensor {} {}", quote(name), array.offset < end ? "overlaps another" : "follows a gap");
    }
    end += array.bytes;
  }
  require(end <= size, "the file is cut short: it has {} of {} bytes; download it again", size,
          end);
  require(end == size, "the file has {} bytes after its last tensor", size - end);
}

void add_file(Weights& weights, const fs::path& path) {
  const std::shared_ptr<const Source> source = open_source(weights.paths.emplace_back(path));
  try {
    Arrays arrays = read(source);
    weights.arrays.merge(arrays);
    if (!arrays.empty()) fail("tensor {} is in another shard too", quote(arrays.begin()->first));
  } catch (const Error& error) {
    fail("{}: {}", quote(path.native()), error.what());
  }
}

Weights open_shards(const fs::path& index) {
  const auto places = Settings::load(index).get<Settings>("weight_map");
  std::map<std::string, std::vector<std::string>> shards;
  for (const std::string& name : places.keys()) {
    const auto shard = places.get<std::string>(name);
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      places.refuse(name, "must name a file in the checkpoint's folder");
    }
    shards[shard].push_back(name);
  }
  require(shards.size() <= kMaxShards, "the checkpoint has {} shards; the limit is {}",
          shards.size(), kMaxShards);
  Weights weights{.paths = {index}};
  for (const auto& [shard, names] : shards) {
    add_file(weights, index.parent_path() / shard);
    for (const std::string& name : names) {
      if (!weights.arrays.contains(name)) places.refuse(name, "is not in " + quote(shard));
    }
  }
  return weights;
}

}  // namespace

Arrays read(const std::shared_ptr<const Source>& source) {
  const std::string text = read_header(*source);
  const uint64_t start = sizeof(uint64_t) + text.size();
  const Settings header(text, "its header");
  Arrays arrays;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    Array& array = arrays[name] = read_entry(header.get<Settings>(name));
    array.source = source;
    array.offset += start;
  }
  check_layout(arrays, start, source->size());
  return arrays;
}

Weights open(const fs::path& folder) {
  std::error_code ignored;
  if (const fs::path single = folder / "model.safetensors"; fs::exists(single, ignored)) {
    Weights weights;
    add_file(weights, single);
    return weights;
  }
  const fs::path index = folder / "model.safetensors.index.json";
  require(fs::exists(index, ignored),
          "{} has no model.safetensors or model.safetensors.index.json; other kinds of weights, "
          "such as PyTorch's .bin files, must be saved as safetensors first",
          quote(folder.native()));
  return open_shards(index);
}

}  // namespace quern::hub::safetensors
