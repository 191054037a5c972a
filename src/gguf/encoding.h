// What the reader and the writer agree on. A file is laid out as
//
//   "GGUF", version, tensor count, key count
//   keys:    name, type, value
//   tensors: name, rank, extents from the fastest on, format, offset into the data
//   padding to the alignment, then the data
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "base/error.h"
#include "gguf/metadata.h"

namespace quern::gguf {

static_assert(std::endian::native == std::endian::little, "numbers are copied as they are stored");

constexpr std::string_view kMagic = "GGUF";

// `Value` lists the scalars in the order of their type numbers, which skip the array's.
constexpr uint32_t kArrayType = 9;
constexpr uint32_t kScalarTypes = std::variant_size_v<Value> / 2;
constexpr uint32_t type_number(uint32_t index) { return index < kArrayType ? index : index + 1; }

/// What tensors' offsets are multiples of.
inline uint64_t alignment(const Metadata& metadata) {
  const int bytes = metadata.find<int>("general.alignment").value_or(32);
  require(bytes > 0, "general.alignment is {}; it must be positive", bytes);
  return bytes;
}

}  // namespace quern::gguf
