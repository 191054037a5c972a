#include "engine/fingerprint.h"

#include <algorithm>
#include <array>

#include "plan/sampling.h"

namespace quern {
namespace {

/// The same on every machine, unlike the standard library's.
struct Hasher {
  uint64_t hash = 0;

  void add_bytes(std::span<const std::byte> bytes) {
    hash = mix(hash, bytes.size());
    for (const std::byte byte : bytes) hash = mix(hash, static_cast<uint64_t>(byte));
  }

  void operator()(const std::string& text) { add_bytes(std::as_bytes(std::span(text))); }
  void operator()(const auto& number) { add_bytes(std::as_bytes(std::span(&number, 1))); }

  template <typename Scalar>
  void operator()(const std::vector<Scalar>& list) {
    for (const Scalar& item : list) (*this)(item);
  }
};

}  // namespace

uint64_t fingerprint_of(const gguf::File& file) {
  Hasher add;
  for (const auto& [key, value] : file.metadata.entries()) {
    if (key.starts_with("split.")) continue;
    add(key);
    std::visit(add, value);
  }
  std::array<std::byte, 256> room{};
  for (const auto& [name, tensor] : file.tensors) {
    add(name);
    add(tensor.format);
    add(tensor.shape);
    const std::span sample = std::span(room).first(std::min<int64_t>(room.size(), tensor.bytes()));
    for (const int halves : {0, 1, 2}) {
      tensor.source->read(tensor.offset + (tensor.bytes() - sample.size()) * halves / 2, sample);
      add.add_bytes(sample);
    }
  }
  return add.hash;
}

}  // namespace quern
