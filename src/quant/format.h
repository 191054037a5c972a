// Every weight format, described once. Back ends derive their layouts and kernels from this table.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace quern {

enum class Format : uint8_t {
  F32,
  F16,
  BF16,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q8_0,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
};

enum class Family : uint8_t {
  Float,
  Affine,  ///< value(code) = code - zero
  Table,   ///< value(code) = table[code]
};

/// How a format's numbers make a weight:
///
///   weight = (block scale × group scale) × value(code) − block offset × group offset
///
/// A block of 32 weights is one group, whose scale and offset are both 1.
struct Scheme {
  Family family = Family::Float;
  int block = 1;  ///< weights that share a block scale: 1 for floats, else 32 or 256
  int group = 1;  ///< weights that share a group scale
  int code_bits = 0;
  int zero = 0;
  std::array<int8_t, 16> table{};
  int scale_bits = 0;  ///< of a group's scale and of its offset; 0 in blocks of 32
  int scale_zero = 0;  ///< group scale = stored scale - scale_zero
  bool offsets = false;
  bool power_of_two = false;  ///< the block scale is 2^(byte - 128) instead of an f16
};

struct FormatInfo {
  Format format;
  std::string_view name;
  uint32_t gguf_id;
  int block_bytes;
  Scheme scheme;
};

/// The IQ4 formats' levels, as GGUF defines them.
constexpr std::array<int8_t, 16> kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of the OCP's E2M1 floats; the block scale holds the half.
constexpr std::array<int8_t, 16> kFp4Values = {0, 1,  2,  3,  4,  6,  8,  12,
                                               0, -1, -2, -3, -4, -6, -8, -12};

// clang-format off
inline constexpr auto kFormats = std::to_array<FormatInfo>({
    {Format::F32,    "f32",     0,   4, {}},
    {Format::F16,    "f16",     1,   2, {}},
    {Format::BF16,   "bf16",   30,   2, {}},
    {Format::Q4_0,   "q4_0",    2,  18, {.family = Family::Affine, .block = 32, .group = 32,
                                         .code_bits = 4, .zero = 8}},
    {Format::Q4_1,   "q4_1",    3,  20, {.family = Family::Affine, .block = 32, .group = 32,
                                         .code_bits = 4, .offsets = true}},
    {Format::Q5_0,   "q5_0",    6,  22, {.family = Family::Affine, .block = 32, .group = 32,
                                         .code_bits = 5, .zero = 16}},
    {Format::Q5_1,   "q5_1",    7,  24, {.family = Family::Affine, .block = 32, .group = 32,
                                         .code_bits = 5, .offsets = true}},
    {Format::Q8_0,   "q8_0",    8,  34, {.family = Family::Affine, .block = 32, .group = 32,
                                         .code_bits = 8, .zero = 128}},
    {Format::Q2_K,   "q2_k",   10,  84, {.family = Family::Affine, .block = 256, .group = 16,
                                         .code_bits = 2, .scale_bits = 4, .offsets = true}},
    {Format::Q3_K,   "q3_k",   11, 110, {.family = Family::Affine, .block = 256, .group = 16,
                                         .code_bits = 3, .zero = 4,
                                         .scale_bits = 6, .scale_zero = 32}},
    {Format::Q4_K,   "q4_k",   12, 144, {.family = Family::Affine, .block = 256, .group = 32,
                                         .code_bits = 4, .scale_bits = 6, .offsets = true}},
    {Format::Q5_K,   "q5_k",   13, 176, {.family = Family::Affine, .block = 256, .group = 32,
                                         .code_bits = 5, .scale_bits = 6, .offsets = true}},
    {Format::Q6_K,   "q6_k",   14, 210, {.family = Family::Affine, .block = 256, .group = 16,
                                         .code_bits = 6, .zero = 32,
                                         .scale_bits = 8, .scale_zero = 128}},
    {Format::IQ4_NL, "iq4_nl", 20,  18, {.family = Family::Table, .block = 32, .group = 32,
                                         .code_bits = 4, .table = kIq4Values}},
    {Format::IQ4_XS, "iq4_xs", 23, 136, {.family = Family::Table, .block = 256, .group = 32,
                                         .code_bits = 4, .table = kIq4Values,
                                         .scale_bits = 6, .scale_zero = 32}},
    {Format::MXFP4,  "mxfp4",  39,  17, {.family = Family::Table, .block = 32, .group = 32,
                                         .code_bits = 4, .table = kFp4Values,
                                         .power_of_two = true}},
});
// clang-format on

constexpr const FormatInfo& info(Format format) { return kFormats[static_cast<size_t>(format)]; }

constexpr bool is_float(Format format) { return info(format).scheme.family == Family::Float; }

/// The bytes of `weights` weights, which must be whole blocks.
constexpr int64_t byte_size(Format format, int64_t weights) {
  return weights / info(format).scheme.block * info(format).block_bytes;
}

std::optional<Format> format_from_gguf(uint32_t id);
/// Letter case is ignored.
std::optional<Format> format_from_name(std::string_view name);

}  // namespace quern
