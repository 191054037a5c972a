// The small floats of GGUF files, held as their bits. Narrowing rounds to nearest even.
#pragma once

#include <bit>
#include <cstdint>

namespace quern {

constexpr float kMaxF16 = 65504.0F;

constexpr float from_f16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t rest = (half & 0x7FFFU) << 13;
  if ((half & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | rest | 0x7F800000U);
  // The product rebases the exponent and normalizes subnormals in one step.
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

constexpr uint16_t to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  if (bits > 0x7F800000U) return sign | 0x7E00U;
  if (bits >= std::bit_cast<uint32_t>(65520.0F)) return sign | 0x7C00U;
  if (bits < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + 0.5F) & 0x7FFU);
  }
  return sign | (bits - (112U << 23) + 0xFFFU + (bits >> 13 & 1)) >> 13;
}

constexpr float from_bf16(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return bits >> 16 | 0x40U;
  return (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
}

}  // namespace quern
