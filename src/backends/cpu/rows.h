#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>

#include "base/numbers.h"
#include "base/thread_pool.h"

namespace quern::cpu {

/// A borrowed matrix, row after row.
template <typename T = float>
struct Rows {
  T* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;

  std::span<T> operator[](int64_t row) const { return {data + row * width, size_t(width)}; }
  operator Rows<const T>() const
    requires(!std::is_const_v<T>)
  {
    return {data, count, width};
  }
  std::span<T> all() const { return {data, size_t(count * width)}; }
};

/// Calls `body(row)` for each row, in tasks that are large enough to be worth another thread.
void for_each_row(ThreadPool& pool, int64_t count, int64_t width, const auto& body) {
  constexpr int64_t kTaskElements = 4096;
  const int64_t step = ceil_div(kTaskElements, width);
  pool.for_each(ceil_div(count, step), [&](int64_t task, int) {
    for (int64_t row = task * step; row < std::min(count, (task + 1) * step); ++row) body(row);
  });
}

}  // namespace quern::cpu
