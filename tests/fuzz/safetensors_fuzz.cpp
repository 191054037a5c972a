// A file is either refused with an `Error`, or all of its arrays can be read.
#include "hub/safetensors.h"

#include <cstdint>

#include "base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto* bytes = reinterpret_cast<const std::byte*>(data);
  quern::hub::safetensors::Arrays arrays;
  try {
    arrays = quern::hub::safetensors::read(quern::memory_source({bytes, bytes + size}));
  } catch (const quern::Error&) {
    return 0;
  }
  for (const auto& [name, array] : arrays) {
    std::vector<std::byte> contents(array.bytes);
    array.source->read(array.offset, contents);
  }
  return 0;
}
