#pragma once

#include <bit>
#include <cstdint>

namespace quern::cuda {

/// A positive number, prepared by the host so that a kernel divides by it in two instructions.
class Divisor {
 public:
  constexpr Divisor(int value = 1)
      : value_(value),
        shift_(31 + std::bit_width<unsigned>(value - 1)),
        inverse_((uint64_t{1} << shift_) / value + 1) {}

  constexpr int value() const { return value_; }
  /// Of a number that is not negative.
  constexpr int quotient(int of) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(of)} * inverse_ >> shift_);
  }
  constexpr int remainder(int of) const { return of - quotient(of) * value_; }

 private:
  int value_;
  int shift_;
  uint32_t inverse_;
};

}  // namespace quern::cuda
