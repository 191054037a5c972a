#pragma once

#include <concepts>
#include <cstdint>

namespace quern {

/// An index into the vocabulary.
using Token = int32_t;

template <std::integral T>
constexpr T ceil_div(T value, std::type_identity_t<T> step) {
  return (value + step - 1) / step;
}

template <std::integral T>
constexpr T round_up(T value, std::type_identity_t<T> step) {
  return ceil_div(value, step) * step;
}

}  // namespace quern
