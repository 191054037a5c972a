#include "backends/cuda/pack.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace quern::cuda {
namespace {

/// One word for each of the four lanes that share a row: eight neighbouring columns.
using Halves = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(8)));

/// Cuts `number(pair)` into the planes of a field, and adds them to `words`.
template <Field kField, typename Word>
void scatter(Word* words, const auto& number) {
#pragma GCC unroll 32
  for (int pair = 0; pair < kField.pairs; ++pair) {
    const Word value = number(pair);
#pragma GCC unroll 5
    for (int index = 0; index < 5; ++index) {
      const int plane = 1 << index;
      if ((kField.bits & plane) == 0) continue;
      const auto [word, shift, low_bit] = kField.place(plane, pair);
      words[word] |= (value >> low_bit & static_cast<uint16_t>((1 << plane) - 1)) << shift;
    }
  }
}

/// What one row puts into a chunk.
template <Format kFormat>
struct RowChunk {
  static constexpr ChunkLayout kLayout{info(kFormat)};

  std::array<uint16_t, kLayout.header_words> header{};
  Halves codes[kLayout.codes.words()] = {};

  void read(const std::byte* stored, int columns) {
    if constexpr (kFormat == Format::F32) {
      for (int i = 0; i < columns; ++i) {
        uint32_t bits = 0;
        std::memcpy(&bits, stored + sizeof bits * i, sizeof bits);
        codes[i / 8][i % 8] = bits >> 16;
        codes[kLanePairs + i / 8][i % 8] = bits;
      }
    } else if constexpr (kLayout.floats) {
      std::memcpy(codes, stored, byte_size(kFormat, columns));
    } else {
      Unpacked numbers{};
      unpack(kFormat, stored, columns, numbers);
      read(numbers);
    }
  }

  void read(const Unpacked& numbers) {
    std::array<uint8_t, 32> factors{};
    for (int group = 0; group < kLayout.groups; ++group) {
      factors[group] = numbers.group_scales[group];
      factors[kLayout.offset_pair(group)] = numbers.group_offsets[group];
    }
    uint16_t* words = header.data();
    scatter<kLayout.scales>(words, [&](int i) { return numbers.block_scales[i]; });
    scatter<kLayout.offsets>(words + kLayout.offsets_at,
                             [&](int i) { return numbers.block_offsets[i]; });
    scatter<kLayout.factors>(words + kLayout.factors_at, [&](int i) { return factors[i]; });
    scatter<kLayout.codes>(codes, [&](int pair) {
      Bytes eight;
      std::memcpy(&eight, &numbers.codes[8 * pair], sizeof eight);
      return __builtin_convertvector(eight, Halves);
    });
  }

  void write(int row, std::byte* chunk) const {
    for (int word = 0; word < kLayout.header_words; ++word) {
      std::memcpy(chunk + kLayout.header_byte(word, row % kHalfPanel) + row / kHalfPanel * 2,
                  &header[word], 2);
    }
    for (int word = 0; word < kLayout.codes.words(); ++word) {
      for (int t = 0; t < 4; ++t) {
        std::memcpy(chunk + kLayout.code_byte(word, row, t),
                    reinterpret_cast<const std::byte*>(&codes[word]) + 4 * t, 4);
      }
    }
  }
};

template <Format kFormat>
void pack(const PanelRows& rows, int64_t columns, std::byte* out) {
  for (int64_t first = 0; first < columns; first += kChunk) {
    for (int row = 0; row < kPanelRows; ++row) {
      RowChunk<kFormat> chunk;
      if (rows[row] != nullptr) {
        chunk.read(rows[row] + byte_size(kFormat, first),
                   std::min<int64_t>(kChunk, columns - first));
      }
      chunk.write(row, out);
    }
    out += RowChunk<kFormat>::kLayout.bytes;
  }
}

constexpr auto kPackers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{pack<kFormats[kIndex].format>...};
}(std::make_index_sequence<kFormats.size()>());

}  // namespace

void pack_panel(Format format, const PanelRows& rows, int64_t columns, std::byte* out) {
  kPackers[static_cast<size_t>(format)](rows, columns, out);
}

}  // namespace quern::cuda
