// The product of a slab of any quantized format. For each row, token and block, in ascending order:
//
//   products = Σ group scale × Σ value(code) × activation     exact, below 2^29
//   offsets  = Σ group offset × Σ activation                  exact
//   part     = fma(−block offset, float(offsets), block scale × float(products))
//   result   = fma(part, activation scale, result)
//
// That sequence is the definition, so every tier gives the same bits. Formats without offsets skip
// the first fma.
#pragma once

#include <array>

#include "backends/cpu/kernels/dot.h"
#include "backends/cpu/kernels/tiles.h"

namespace quern::cpu::QUERN_TIER {

template <Format F>
class QuantizedProduct {
  static constexpr Scheme kScheme = info(F).scheme;
  static constexpr BlockLayout kLayout{kScheme};
  using Sum = Dot<F>;
  static constexpr bool kGrouped = kScheme.scale_bits > 0;
  static constexpr int kPairs = ceil_div(kLayout.groups, 2);
  /// What the runs leave out of each weight's value. The sums of the activations make it up.
  static constexpr int kBias = lowest_value(kScheme) + Sum::kCentre;

  /// One block's scales and offsets for a vector of rows. Pairs are two groups' 16-bit numbers.
  struct Factors {
    Floats scale;
    Floats negated_offset;
    Ints multipliers[kLayout.groups];
    Ints bias_pairs[kPairs];
    Ints offset_pairs[kPairs];
  };

 public:
  using Input = Quantized<kScheme.block>;
  static constexpr int kBlock = kScheme.block;
  static constexpr int kBlockBytes = kLayout.bytes;
  /// Blocks that are expanded at a time, so that a strip's stay in the first-level cache.
  static constexpr int kChunkBlocks = std::max(256 / kBlock / Sum::kSlices, 1);

  /// A slab's block with a byte for each code, for many tokens to share.
  struct Expanded {
    Factors factors[kSlabVectors];
    Ints codes[kLayout.units][Sum::kSlices][kUnitQuads][kSlabVectors];
  };

  /// `blocks[vector]` is the block of that vector's panel.
  static void expand(const SlabBlock& block, Expanded& out) {
    QUERN_UNROLL
    for (int vector = 0; vector < kSlabVectors; ++vector) {
      read_factors(block, vector, out.factors[vector]);
    }
    for (int unit = 0; unit < kLayout.units; ++unit) {
      QUERN_UNROLL
      for (int quad = 0; quad < kUnitQuads; ++quad) {
        QUERN_UNROLL
        for (int i = 0; i < Sum::kSlices * kSlabVectors; ++i) {
          const int slice = i / kSlabVectors;
          const int vector = i % kSlabVectors;
          out.codes[unit][slice][quad][vector] = read_codes(block, unit, slice, quad, vector);
        }
      }
    }
  }

  template <int Tokens>
  QUERN_KERNEL static void tile(const Expanded* weights, int blocks, const std::byte* const* tokens,
                                int64_t first_block, float* out) {
    for (int block = 0; block < blocks; ++block) {
      const auto codes = [&](int unit, int slice, int quad, int vector) {
        return weights[block].codes[unit][slice][quad][vector];
      };
      add_block<Tokens>(weights[block].factors, codes, tokens, first_block + block, out);
    }
  }

  /// For one token, straight from the panels, which it prefetches as it goes.
  static void stream(SlabBlock block, int blocks, const std::byte* token, int64_t first_block,
                     float* out) {
    for (int i = 0; i < blocks; ++i, block.advance(kBlockBytes)) {
      Factors factors[kSlabVectors];
      QUERN_UNROLL
      for (int vector = 0; vector < kSlabVectors; ++vector) {
        read_factors(block, vector, factors[vector]);
      }
      block.prefetch_ahead(0, kLayout.codes_at);
      const auto codes = [&](int unit, int slice, int quad, int vector) {
        if (slice + quad + vector == 0) {
          block.prefetch_ahead(kLayout.codes_at + unit * kLayout.unit_bytes, kLayout.unit_bytes);
        }
        return read_codes(block, unit, slice, quad, vector);
      };
      add_block<1>(factors, codes, &token, first_block + i, out);
    }
  }

 private:
  /// Four numbers in each lane.
  template <Field kField>
  static Ints read_quad(const std::byte* lines, int quad) {
    Words numbers{};
    const auto join = [&](int plane) {
      if ((kField.bits & plane) == 0) return;
      const Field::Place place = kField.place(plane, quad);
      const auto stored = load<Words>(lines + place.line * kLine);
      const int up = place.low_bit - place.shift;
      numbers |= (up > 0 ? stored << up : stored >> -up) & place.mask;
    };
    join(8), join(4), join(2), join(1);
    return as<Ints>(numbers);
  }

  static Ints read_codes(const SlabBlock& block, int unit, int slice, int quad, int vector) {
    const Ints stored = read_quad<kLayout.codes>(
        block.at(vector, kLayout.codes_at + unit * kLayout.unit_bytes, 4), quad);
    if constexpr (kScheme.family == Family::Table) {
      static constexpr auto kTables = [] {
        std::array<std::array<uint8_t, 16>, Sum::kSlices> tables{};
        for (int i = 0; i < 16 * Sum::kSlices; ++i) {
          const int code = kScheme.table[i % 16] - lowest_value(kScheme);
          tables[i / 16][i % 16] = Sum::kSlices == 1 ? code : code >> i / 16 * 4 & 15;
        }
        return tables;
      }();
      return look_up(kTables[slice].data(), stored);
    } else {
      return Sum::kSlices == 1 ? stored : stored >> 4 * slice & 0x0F0F0F0F;
    }
  }

  static Ints pair(Ints low, Ints high) { return (low & 0xFFFF) | as<Ints>(as<Words>(high) << 16); }

  static void read_factors(const SlabBlock& block, int vector, Factors& out) {
    if constexpr (kScheme.power_of_two) {
      // The two smallest powers are subnormal.
      const Ints byte = load_i8(block.at(vector, 0, 1)) & 255;
      out.scale = as<Floats>(byte < 2 ? (byte + 1) << 21 : (byte - 1) * (1 << 23));
    } else {
      out.scale = load_f16(block.at(vector, 0, 2));
    }
    if constexpr (kScheme.offsets) {
      out.negated_offset = -load_f16(block.at(vector, kLayout.offsets_at, 2));
    }
    if constexpr (kGrouped) {
      const auto number = [&](int index) {
        const std::byte* lines = block.at(vector, kLayout.factors_at, 4);
        return read_quad<kLayout.factors>(lines, index / 4) >> index % 4 * 8 & 255;
      };
      QUERN_UNROLL
      for (int group = 0; group < kLayout.groups; group += 2) {
        const Ints even = number(group) - kScheme.scale_zero;
        const Ints odd = number(group + 1) - kScheme.scale_zero;
        out.multipliers[group] = Sum::multiplier(even);
        out.multipliers[group + 1] = Sum::multiplier(odd);
        if constexpr (kBias != 0) out.bias_pairs[group / 2] = pair(even * kBias, odd * kBias);
        if constexpr (kScheme.offsets) {
          const int index = kLayout.groups + group;
          out.offset_pairs[group / 2] = pair(number(index), number(index + 1));
        }
      }
    }
  }

  /// Σ `pairs` × the sums of the groups' activations.
  static Ints weigh_sums(const Ints* pairs, const Input& input) {
    const int16_t* sums = kScheme.group == 16 ? input.sums_of_16 : input.sums_of_32;
    Ints total{};
    QUERN_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      total = add_short_products(total, pairs[i], broadcast(sums + 2 * i));
    }
    return total;
  }

  template <int Tokens>
  static void add_block(const Factors* factors, auto codes, const std::byte* const* tokens,
                        int64_t block, float* out) {
    const Input* inputs[Tokens];
    Ints totals[Tokens][kSlabVectors];
    for_each_sum<Tokens>([&](int token, int vector) {
      inputs[token] = reinterpret_cast<const Input*>(tokens[token]) + block;
      const Ints bias = splat(kBias & 0xFFFF);
      totals[token][vector] =
          kBias == 0 ? Ints{}
                     : weigh_sums(kGrouped ? factors[vector].bias_pairs : &bias, *inputs[token]);
    });
#pragma GCC unroll 1
    for (int unit = 0; unit < kLayout.units; ++unit) {
      QUERN_UNROLL
      for (int first = 0; first < Sum::kSlices * kUnitQuads; first += Sum::kRunQuads) {
        add_run<Tokens>(factors, codes, inputs, {unit, first / kUnitQuads, first % kUnitQuads},
                        totals);
      }
    }
    for_each_sum<Tokens>([&](int token, int vector) {
      const Input& input = *inputs[token];
      Floats part = factors[vector].scale * to_floats(totals[token][vector]);
      if constexpr (kScheme.offsets) {
        const Ints one = splat(1);
        const Ints offsets = weigh_sums(kGrouped ? factors[vector].offset_pairs : &one, input);
        part = fused(factors[vector].negated_offset, to_floats(offsets), part);
      }
      float* result = out + token * kStripRows + vector * kLanes;
      store(result, fused(part, splat(input.scale), load<Floats>(result)));
    });
  }

  struct Run {
    int unit;
    int slice;
    int first_quad;
  };

  template <int Tokens>
  static void add_run(const Factors* factors, auto codes, const Input* const* inputs, Run run,
                      Ints (*totals)[kSlabVectors]) {
    Ints sums[Tokens][kSlabVectors];
    QUERN_UNROLL
    for (int i = 0; i < Sum::kRunQuads; ++i) {
      const int quad = run.first_quad + i;
      const Ints weights[] = {codes(run.unit, run.slice, quad, 0),
                              codes(run.unit, run.slice, quad, 1)};
      for_each_sum<Tokens>([&](int token, int vector) {
        const Input& input = *inputs[token];
        const Ints activations = broadcast(input.codes + run.unit * kUnit + 4 * quad);
        Ints& sum = sums[token][vector];
        sum = i == 0 ? Sum::start(weights[vector], activations, input.centres[run.unit])
                     : Sum::add(sum, weights[vector], activations);
        pin(sum);
      });
    }
    const int group = run.unit * (kUnit / kScheme.group) + 4 * run.first_quad / kScheme.group;
    for_each_sum<Tokens>([&](int token, int vector) {
      const Ints multiplier =
          kGrouped ? factors[vector].multipliers[group] : Sum::multiplier(splat(1));
      Ints& total = totals[token][vector];
      total = Sum::finish(total, sums[token][vector], multiplier, run.slice);
    });
  }
};

}  // namespace quern::cpu::QUERN_TIER
