// Messages between ranks. All run one version on little-endian processors, so plain data goes as it
// lies in memory.
#pragma once

#include <ranges>
#include <span>
#include <string>
#include <type_traits>

#include "base/error.h"
#include "base/numbers.h"
#include "cluster/link.h"
#include "plan/step.h"

namespace quern::cluster {

/// Every item starts at a multiple of this, so that lists can be used where they lie.
constexpr size_t kAlignment = 8;

class Writer {
 public:
  template <typename T>
  Writer& put(const T& item) {
    return append(std::span(&item, 1));
  }

  Writer& put_list(const std::ranges::contiguous_range auto& items) {
    return put(uint64_t{std::ranges::size(items)}).append(std::span(items));
  }

  Writer& put_texts(std::span<const std::string> texts);

  /// Without its inputs, outputs and failures.
  Writer& put_step(const Step& step);

  Bytes finish() { return std::move(bytes_); }

 private:
  template <typename T, size_t kExtent>
  Writer& append(std::span<T, kExtent> items) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kAlignment);
    const auto bytes = std::as_bytes(items);
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
    bytes_.resize(round_up(bytes_.size(), kAlignment));
    return *this;
  }

  Bytes bytes_;
};

/// What it returns is borrowed from it.
class Reader {
 public:
  explicit Reader(Bytes bytes) : bytes_(std::move(bytes)) {}

  template <typename T>
  T get() {
    return take<T>(1)[0];
  }

  template <typename T>
  std::span<const T> get_list() {
    return take<T>(get<uint64_t>());
  }

  std::string_view get_text();
  std::vector<std::string> get_texts();
  Step get_step();

 private:
  template <typename T>
  std::span<const T> take(uint64_t count) {
    require(at_ <= bytes_.size() && count <= (bytes_.size() - at_) / sizeof(T),
            "a message from another rank ends early");
    const auto* first = reinterpret_cast<const T*>(bytes_.data() + at_);
    at_ += round_up<size_t>(count * sizeof(T), kAlignment);
    return {first, static_cast<size_t>(count)};
  }

  Bytes bytes_;
  size_t at_ = 0;
  std::vector<Span> spans_;
  std::vector<Sampling> sampling_;
};

}  // namespace quern::cluster
