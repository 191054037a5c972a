// A file is either refused with an `Error`, or all of its tensors can be read.
#include <cstdint>

#include "base/error.h"
#include "gguf/file.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto* bytes = reinterpret_cast<const std::byte*>(data);
  quern::gguf::File file;
  try {
    file = quern::gguf::read(quern::memory_source({bytes, bytes + size}));
  } catch (const quern::Error&) {
    return 0;
  }
  for (const auto& [name, tensor] : file.tensors) tensor.floats();
  return 0;
}
