#pragma once

#include <cstddef>
#include <memory>

namespace quern::cpu {

/// Zeroed, page-aligned memory that costs nothing until it is touched.
class Memory {
 public:
  enum class Pages : bool {
    Small,  ///< for what fills slowly
    Huge,   ///< for what is streamed
  };

  Memory() = default;
  explicit Memory(size_t bytes, Pages pages = Pages::Huge);

  /// Grows to at least `bytes`, and then forgets what it held.
  void reserve(size_t bytes) {
    if (bytes > mapping_.get_deleter().bytes) *this = Memory(bytes);
  }

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(mapping_.get());
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* mapping) const;
  };
  std::unique_ptr<void, Unmap> mapping_{nullptr, {0}};
};

}  // namespace quern::cpu
