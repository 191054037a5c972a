// What keeps a template, which is a stranger's program, from hanging or exhausting the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace quern::jinja {

struct Collection;

struct Limits {
  /// A step is an expression, a statement, an element, a character or 64 bytes copied.
  int64_t steps = 10'000'000;
  int64_t memory = int64_t{512} << 20;
};

/// While it lives, this thread's work on values counts against its limits. The count is per thread,
/// not a parameter, so that no string or list can be made without being counted.
class Sandbox {
 public:
  explicit Sandbox(Limits limits = {});
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox();

  static void spend(int64_t steps = 1);
  static void spend_bytes(size_t bytes) { spend(1 + static_cast<int64_t>(bytes / 64)); }
  static void hold(size_t bytes);
  static void release(size_t bytes) noexcept;

  /// Empties `collection` at the end, because it may have become part of a cycle.
  static void watch(const std::shared_ptr<Collection>& collection);

 private:
  Limits limits_;
  Limits used_ = {.steps = 0, .memory = 0};
  std::vector<std::weak_ptr<Collection>> watched_;
  Sandbox* outer_;
};

/// One step, and one level of recursion while it lives.
class Nested {
 public:
  static constexpr int kMaxDepth = 512;

  Nested();
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested();
};

/// An allocator that counts against the sandbox.
template <typename T>
struct Metered {
  using value_type = T;

  Metered() = default;
  template <typename Other>
  Metered(const Metered<Other>&) {}

  T* allocate(size_t count) {
    Sandbox::hold(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* data, size_t count) noexcept {
    Sandbox::release(count * sizeof(T));
    std::allocator<T>().deallocate(data, count);
  }
  bool operator==(const Metered&) const = default;
};

}  // namespace quern::jinja
