// How weights lie in the GPU's memory. It takes the bytes of `held_size`, and loses nothing.
//
// A panel is 16 rows and a chunk is 256 columns of it; a matrix is [group][panel][chunk], filled
// up with zeros. Each lane of a warp finds its share of a tensor core's operand in its own 16 bytes
// of a line. Lane 4g + t holds rows g and g + 8, and of each the 32 pairs of columns 8i + 2t, + 1:
//
//   chunk:  | header | line | line | ... |
//   line:   | lane 0: row g, row g + 8, row g, row g + 8 | lane 1: ... |     four words a lane
//
// A word holds the first numbers of some pairs in its low half, and the second in its high half, so
// that one mask makes two f16 of them. In the header, a pair is one number of rows g and g + 8.
// The chunks of grids differ: see grid_layout.h.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backends/cuda/grid_layout.h"
#include "base/half.h"
#include "quant/unpack.h"

namespace quern::cuda {

constexpr int kLanePairs = kChunk / 8;

/// Pairs of `bits`-bit numbers, cut into planes of 16, 8, 4, 2 and 1 bits, low bits first.
struct Field {
  int pairs;
  int bits;

  /// Where one plane of a pair is.
  struct Place {
    int word;
    int shift;    ///< of the plane's bits in each half of the word
    int low_bit;  ///< of the plane's bits in the number
  };

  /// The bits of a number that are in planes wider than `plane`.
  constexpr int bits_before(int plane) const { return bits & -(2 * plane); }
  constexpr int words() const { return pairs * bits / 16; }

  /// Neighbours are a nibble apart in every narrow plane, so that one shift serves two pairs.
  constexpr Place place(int plane, int pair) const {
    const int index = pair % (16 / plane);
    return {(pairs * bits_before(plane) + pair * plane) / 16,
            plane > 4 ? index * plane : index % 4 * 4 + index / 4 * plane, bits_before(plane)};
  }
};

/// One chunk of a panel. Its header has these words for each g:
///
///   | block scales | block offsets | group scales, group offsets |
///
/// Floats have no header. Their code is their upper 16 bits; the rest of an f32 follows as more.
/// Where group scales are floats, the chunk is one block with no scale of its own.
struct ChunkLayout {
  constexpr explicit ChunkLayout(const FormatInfo& format)
      : scheme(format.scheme),
        floats(scheme.family == Family::Float),
        blocks(floats                ? 0
               : scheme.float_scales ? 1
                                     : kChunk / scheme.block),
        groups(scheme.scale_bits > 0 ? kChunk / scheme.group : 0),
        scales{scheme.float_scales ? 0 : blocks, scheme.power_of_two ? 8 : 16},
        offsets{scheme.offsets ? blocks : 0, 16},
        factors{scheme.offsets ? 2 * groups : groups, scheme.scale_bits},
        codes{floats ? kLanePairs * format.block_bytes / 2 : kLanePairs,
              floats ? 16 : scheme.code_bits},
        offsets_at(scales.words()),
        factors_at(offsets_at + offsets.words()),
        header_words(factors_at + factors.words()),
        header_bytes(header_words * 4 * kHalfPanel),
        grid(scheme.family == Family::Grid ? GridLayout(scheme) : GridLayout()),
        first_entry(cuda::first_entry(scheme.codebook)),
        bytes(scheme.family == Family::Grid ? grid.bytes
                                            : header_bytes + codes.words() / 2 * kLineBytes) {}

  /// Header words come in fours for each g, and those left over singly.
  constexpr int header_byte(int word, int g) const {
    return word < header_words / 4 * 4 ? (word / 4 * kHalfPanel + g) * 16 + word % 4 * 4
                                       : (word * kHalfPanel + g) * 4;
  }

  constexpr int code_byte(int word, int row, int t) const {
    const int lane = row % kHalfPanel * 4 + t;
    return header_bytes + word / 2 * kLineBytes + lane * 16 + (word % 2 * 2 + row / kHalfPanel) * 4;
  }

  /// The pair of `factors` that is a group's offset. Lane t needs pairs t, t + 4 and so on.
  constexpr int offset_pair(int group) const {
    return groups + (groups == 8 ? group : group / 8 * 8 + group % 2 * 4 + group % 8 / 2);
  }

  Scheme scheme;
  bool floats;
  int blocks;
  int groups;  ///< that have a scale of their own
  Field scales;
  Field offsets;
  Field factors;
  Field codes;
  int offsets_at;
  int factors_at;
  int header_words;
  int header_bytes;
  GridLayout grid;
  int first_entry;
  int bytes;
};

/// 2^(byte - 128)
constexpr float power_of_two(uint32_t byte) {
  return std::bit_cast<float>(byte < 2 ? 0x200000U << byte : (byte - 1) << 23);
}

constexpr float grid_weight_at(const ChunkLayout& layout, const uint32_t* all_entries,
                               const uint16_t* chunk, int row, int column) {
  const auto read = [&](Bits bits, int count) -> int {
    return chunk[2 * bits.word + bits.shift / 16] >> bits.shift % 16 & ((1 << count) - 1);
  };
  const Scheme& scheme = layout.scheme;
  const GridLayout& grid = layout.grid;
  const int g = row % kHalfPanel;
  const int lower = row / kHalfPanel;
  const int unit = column / kUnit;
  const int lane = 4 * g + column % kUnit / 8;
  const int pass = column % 8 / scheme.entry;
  const int index = read(grid.low(pass, lane, lower, unit), 8) |
                    read(grid.high(pass, lane, lower, unit), grid.high_bits) << 8;
  const Bits signs = grid.signs(lane, lower, unit);
  const int sign = grid.has_signs() ? read({signs.word, signs.shift + column % 8 * 4}, 1) : 0;
  const int level = all_entries[layout.first_entry + index] >> column % scheme.entry * 4 & 15;
  return unit_of(scheme) * from_f16(read(GridLayout::block_scale(g, lower), 16)) *
         group_scale(scheme, read(grid.group_scale(g, lower, unit, column / 16 % 2), 4)) *
         static_cast<float>(scheme.table[level + 8 * sign]);
}

/// One weight of a packed chunk, the slow way. `all_entries` is from codebooks.h.
constexpr float weight_at(Format format, const ChunkLayout& layout, const uint32_t* all_entries,
                          const uint16_t* chunk, int row, int column) {
  if (layout.scheme.family == Family::Grid) {
    return grid_weight_at(layout, all_entries, chunk, row, column);
  }
  const auto number = [](const Field& field, int pair, const auto& half_of_word) {
    uint32_t value = 0;
    for (int plane = 16; plane > 0; plane /= 2) {
      if ((field.bits & plane) == 0) continue;
      const Field::Place place = field.place(plane, pair);
      value |= (half_of_word(place.word) >> place.shift & ((1U << plane) - 1)) << place.low_bit;
    }
    return value;
  };
  const auto code = [&](int first_pair) {
    return number(layout.codes, first_pair + column / 8, [&](int word) {
      return chunk[layout.code_byte(word, row, column % 8 / 2) / 2 + column % 2];
    });
  };
  const auto header = [&](const Field& field, int at, int pair) {
    return number(field, pair, [&](int word) {
      return chunk[layout.header_byte(at + word, row % kHalfPanel) / 2 + row / kHalfPanel];
    });
  };
  if (format == Format::F32) return std::bit_cast<float>(code(0) << 16 | code(kLanePairs));
  if (layout.floats) return format == Format::F16 ? from_f16(code(0)) : from_bf16(code(0));

  const Scheme& scheme = layout.scheme;
  const int block = column / scheme.block;
  const int group = column / scheme.group;
  float scale = unit_of(scheme);
  if (!scheme.float_scales) {
    const uint32_t stored = header(layout.scales, 0, block);
    scale *= scheme.power_of_two ? power_of_two(stored) : from_f16(stored);
  }
  float offset = scheme.offsets ? from_f16(header(layout.offsets, layout.offsets_at, block)) : 0;
  if (layout.groups > 0) {
    const auto factor = [&](int pair) -> int {
      return header(layout.factors, layout.factors_at, pair);
    };
    scale *= group_scale(scheme, factor(group));
    if (scheme.offsets) offset *= static_cast<float>(factor(layout.offset_pair(group)));
  }
  const int value = scheme.family == Family::Table ? scheme.table[code(0)]
                                                   : static_cast<int>(code(0)) - scheme.zero;
  return scale * static_cast<float>(value) - offset;
}

/// Packed weights on the device.
struct Matrix {
  std::byte* data = nullptr;
  Format format = Format::F32;
  /// The upper half of each panel is rows of a gate, and the lower the same rows of its up matrix.
  bool gated = false;
  int rows = 0;  ///< of the result
  int groups = 1;
  int panels = 0;  ///< of one group
  int chunks = 0;  ///< of one panel
  int chunk_bytes = 0;

  constexpr int64_t panel_bytes() const { return int64_t{chunks} * chunk_bytes; }
  constexpr int64_t group_bytes() const { return panel_bytes() * panels; }
  constexpr int64_t bytes() const { return group_bytes() * groups; }
  constexpr std::byte* panel(int group, int index) const {
    // 2^32 chunks would be terabytes, and a kernel is slow to multiply more bits.
    const uint32_t first = (uint32_t(group) * panels + index) * chunks;
    return data + uint64_t{first} * uint32_t(chunk_bytes);
  }
};

}  // namespace quern::cuda
