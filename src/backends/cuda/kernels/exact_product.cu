// The CPU's product, bit for bit, on its own panels: see backends/cpu/layout.h, and the sequence
// that opens backends/cpu/kernels/quantized_product.h.
//
// A block has one strip of one tile, and a warp one panel. A line of a panel is four columns of 16
// rows, which is how the integer tensor cores want them: lane 4g + t takes quads t and t + 4 of
// each 32 columns, for rows g and g + 8. Sums within a block are exact, and below 2^29.
#include "backends/cpu/layout.h"
#include "backends/cuda/codebooks.h"
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/chunk.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = cpu::kStripPanels * kWarp;
constexpr uint32_t kEachByte = 0x01010101;

/// Rows g and g + 8 times places 2t and 2t + 1.
using Totals = int[4];

/// By 16 columns, and then by rows g and g + 8.
using UnitBytes = uint32_t[2][2];

QUERN_DEVICE void add_unit(Totals& sums, const UnitBytes& weights, uint2 codes) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights[0][0]), "r"(weights[0][1]), "r"(weights[1][0]), "r"(weights[1][1]),
        "r"(codes.x), "r"(codes.y));
}

QUERN_DEVICE void add_half_unit(Totals& sums, const uint32_t (&weights)[2], uint32_t codes) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(codes));
}

/// One row of one block of a panel.
template <Format kFormat>
struct BlockRow {
  static constexpr Scheme kScheme = info(kFormat).scheme;
  static constexpr cpu::BlockLayout kLayout{kScheme};

  const std::byte* block;
  int row;

  QUERN_DEVICE uint32_t quad(cpu::Field field, int at, unsigned index) const {
    uint32_t numbers = 0;
#pragma unroll
    for (int plane = 8; plane > 0; plane /= 2) {
      if ((field.bits & plane) == 0) continue;
      const auto [line, shift, low_bit, mask] = field.place(plane, index);
      numbers |= as<uint32_t>(block + at + line * cpu::kLine + 4 * row) >> shift << low_bit & mask;
    }
    return numbers;
  }

  QUERN_DEVICE int number(cpu::Field field, int at, unsigned index) const {
    return quad(field, at, index / 4) >> index % 4 * 8 & 255;
  }

  /// Four of `value(code)`, as signed bytes.
  QUERN_DEVICE uint32_t values(int unit, unsigned index) const {
    constexpr Scheme scheme = kScheme;
    constexpr cpu::BlockLayout layout = kLayout;
    constexpr uint32_t kSigns = 0x80 * kEachByte;
    const uint32_t codes = quad(layout.codes, layout.codes_at + unit * layout.unit_bytes, index);
    if constexpr (scheme.family == Family::Affine) {
      if (scheme.zero == 0) return codes;
      return (scheme.code_bits == 8 ? codes : (codes | kSigns) - scheme.zero * kEachByte) ^ kSigns;
    } else {
      uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420);
      if constexpr (scheme.family == Family::Grid) {
        constexpr int kFirst = first_entry(scheme.codebook);
        const unsigned column = unit * kUnit + 4 * index;
        const unsigned at = column / scheme.entry;
        const int entry = number(layout.low_indices, layout.low_indices_at, at) |
                          number(layout.high_indices, layout.high_indices_at, at) << 8;
        nibbles = nibbles << 3 | all_entries[kFirst + entry] >> column % scheme.entry * 4;
      }
      constexpr uint32_t kTable[] = {table_word(scheme, 0), table_word(scheme, 1),
                                     table_word(scheme, 2), table_word(scheme, 3)};
      return table_bytes(kTable, nibbles) ^ kSigns;
    }
  }

  QUERN_DEVICE int group_scale(int group) const {
    constexpr Scheme scheme = kScheme;
    constexpr cpu::BlockLayout layout = kLayout;
    if (layout.units == 1) return 1;
    return scheme.scale_step * number(layout.factors, layout.factors_at, group) - scheme.scale_zero;
  }

  QUERN_DEVICE int group_offset(int group) const {
    constexpr cpu::BlockLayout layout = kLayout;
    return layout.units == 1 ? 1 : number(layout.factors, layout.factors_at, layout.groups + group);
  }

  /// `half` counts only where each half of a block has a float for its scale.
  QUERN_DEVICE float scale(int half) const {
    constexpr Scheme scheme = kScheme;
    if constexpr (scheme.float_scales) {
      constexpr float kFactor = 256 * unit_of(scheme);
      const int byte = as<uint8_t>(block + half * kPanelRows + row);
      return kFactor * __half2float(__ushort_as_half(byte << 7));
    } else if constexpr (scheme.power_of_two) {
      return power_of_two(as<uint8_t>(block + row));
    } else {
      return __half2float(as<__half>(block + 2 * row));
    }
  }

  QUERN_DEVICE float offset() const {
    constexpr int kAt = kLayout.offsets_at;
    return __half2float(as<__half>(block + kAt + 2 * row));
  }
};

/// What a warp works on.
struct Share {
  const ExactProduct::Part* part;
  Tile tile;
  const std::byte* panel;  ///< null if there is nothing to do
  int first_row;

  QUERN_DEVICE static Share of(const ExactProduct& job, int64_t panel_bytes) {
    const ExactProduct::Part& part = job.parts[blockIdx.y];
    const int strips = ceil_div(part.out.width, int{cpu::kStripRows});
    const int index = blockIdx.x / strips;
    const int strip = blockIdx.x % strips;
    if (index >= *job.grouping.tile_count) return {};
    const Tile tile = job.grouping.tiles[index];
    if (!job.wave.has(tile.group)) return {};
    return {&part, tile,
            job.wave.homes[tile.group] + part.offset + (warp_id() * strips + strip) * panel_bytes,
            strip * cpu::kStripRows + warp_id() * kPanelRows};
  }

  /// Both are counted from this share's first.
  QUERN_DEVICE void write(int place, int row, float sum) const {
    row += first_row;
    if (place >= tile.count || row >= part->out.width) return;
    if (part->scales != nullptr) sum *= part->scales[tile.group];
    if (part->biases.data != nullptr) sum += part->biases[tile.group][row];
    part->out[tile.first + place][row] = sum;
  }
};

/// Adds one block to the results of `octets` octets, of which `codes` and `scales` are the first's.
template <Format kFormat, int kOctets>
QUERN_DEVICE void add_block(const std::byte* block, const uint2* codes, const float2* scales,
                            int blocks, int octets, Sums (&results)[kOctets]) {
  constexpr Scheme scheme = info(kFormat).scheme;
  constexpr int kUnits = cpu::block_columns(scheme) / kUnit;
  const int t = lane_id() % 4;
  const BlockRow<kFormat> rows[] = {{block, lane_id() / 4}, {block, lane_id() / 4 + kHalfPanel}};
  Totals products[kOctets] = {};
  Totals others[kOctets] = {};  // the offsets; or with scales that are floats, the second half
  // One token waits for memory, so it asks for a whole block at once.
#pragma unroll(kOctets == 1 ? 8 : 1)
  for (int unit = 0; unit < kUnits; ++unit) {
    UnitBytes values;
    UnitBytes offsets;
    int factors[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2;
      const int group = scheme.group == kUnit ? unit : 2 * unit + half;
      values[half][i % 2] = rows[i % 2].values(unit, 4 * half + t);
      factors[half][i % 2] = rows[i % 2].group_scale(group);
      if (scheme.offsets) offsets[half][i % 2] = rows[i % 2].group_offset(group) * kEachByte;
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet > 0 && octet >= octets) break;
      const uint2 own = codes[(octet * blocks * kUnits + unit) * kWarp];
      Totals halves[2] = {};
      if constexpr (scheme.group == kUnit) {
        add_unit(halves[0], values, own);
      } else {
        add_half_unit(halves[0], values[0], own.x);
        add_half_unit(scheme.float_scales ? others[octet] : halves[1], values[1], own.y);
      }
      if constexpr (scheme.offsets) add_unit(others[octet], offsets, own);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        products[octet][i] += factors[0][i / 2] * halves[0][i] + factors[1][i / 2] * halves[1][i];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    if (i >= 4 && i / 4 >= octets) break;
    const BlockRow<kFormat>& row = rows[i % 4 / 2];
    const auto other = static_cast<float>(others[i / 4][i % 4]);
    float part = row.scale(0) * static_cast<float>(products[i / 4][i % 4]);
    if constexpr (scheme.float_scales) part = fmaf(row.scale(1), other, part);
    if constexpr (scheme.offsets) part = fmaf(-row.offset(), other, part);
    const float2 pair = scales[i / 4 * blocks * (kOctet / 2)];
    results[i / 4][i % 4] = fmaf(part, i % 2 == 0 ? pair.x : pair.y, results[i / 4][i % 4]);
  }
}

template <Format kFormat, int kOctets>
__global__ void __launch_bounds__(kThreads)
    quantized_kernel(Stamp stamp, const __grid_constant__ ExactProduct job) {
  constexpr Scheme scheme = info(kFormat).scheme;
  constexpr int kBlockBytes = cpu::BlockLayout(scheme).bytes;
  constexpr int kUnits = cpu::block_columns(scheme) / kUnit;
  begin(stamp);
  const int blocks = job.in.columns / (kUnits * kUnit);
  const Share share = Share::of(job, blocks * kBlockBytes);
  if (share.panel == nullptr) return;
  prefetch(share.panel, blocks * kBlockBytes);

  const int t = lane_id() % 4;
  const int64_t first = int64_t{share.tile.first / kOctet} * blocks;
  const uint2* codes = reinterpret_cast<const uint2*>(job.in.codes) + first * kUnits * kWarp;
  const float2* scales = reinterpret_cast<const float2*>(job.in.scales + first * kOctet);
  Sums results[kOctets] = {};
#pragma unroll(kOctets == 1 && kUnits == 1 ? 4 : 1)
  for (int block = 0; block < blocks; ++block) {
    add_block<kFormat>(share.panel + block * kBlockBytes, codes + block * kUnits * kWarp + lane_id(),
                       scales + block * (kOctet / 2) + t, blocks,
                       ceil_div(share.tile.count, int{kOctet}), results);
  }
  constexpr float kFactor = scheme.family == Family::Grid ? unit_of(scheme) : 1;
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    share.write(i / 4 * kOctet + 2 * t + i % 2, lane_id() / 4 + i % 4 / 2 * kHalfPanel,
                results[i / 4][i % 4] * kFactor);
  }
}

// Each sum runs through the columns in order. A lane has one row, and four places of each octet.
__global__ void __launch_bounds__(kThreads)
    float_kernel(Stamp stamp, const __grid_constant__ ExactProduct job) {
  begin(stamp);
  const int columns = job.in.columns;
  const Share share = Share::of(job, (job.format == Format::F32 ? 4 : 2) * kPanelRows * columns);
  if (share.panel == nullptr) return;
  const int row = lane_id() % kPanelRows;
  for (int first = lane_id() / kPanelRows * 4; first < share.tile.count; first += kOctet) {
    const float* in =
        reinterpret_cast<const float*>(job.in.codes) + int64_t{share.tile.first + first} * columns;
    float sums[4] = {};
#pragma unroll 8
    for (int column = 0; column < columns; ++column) {
      const int at = column * kPanelRows + row;
      const float weight = job.format == Format::F32 ? as<float>(share.panel + 4 * at)
                           : job.format == Format::F16
                               ? __half2float(as<__half>(share.panel + 2 * at))
                               : __uint_as_float(as<uint16_t>(share.panel + 2 * at) << 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(weight, in[i * columns + column], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) share.write(first + i, row, sums[i]);
  }
}

using Kernel = void (*)(Stamp, ExactProduct);

template <Format kFormat, int kPlaces>
constexpr Kernel kernel_of() {
  if constexpr (is_float(kFormat)) {
    return float_kernel;
  } else {
    constexpr Format kAlike = first_alike(kFormat, [](Format of) { return info(of).scheme; });
    return quantized_kernel<kAlike, kPlaces / kOctet>;
  }
}

template <int kPlaces, size_t... kIndex>
Kernel kernel_for(Format format, std::index_sequence<kIndex...>) {
  const Kernel kernels[] = {kernel_of<static_cast<Format>(kIndex), kPlaces>()...};
  return kernels[static_cast<size_t>(format)];
}

}  // namespace

void multiply_exactly(Queue& queue, const ExactProduct& job) {
  constexpr auto kAll = std::make_index_sequence<kFormats.size()>();
  const Kernel kernel = job.tile_width == kFewPlaces ? kernel_for<kFewPlaces>(job.format, kAll)
                                                     : kernel_for<kManyPlaces>(job.format, kAll);
  const int strips = ceil_div(job.parts[0].out.width, cpu::kStripRows);
  launch(queue, job.part_count == 2 ? "gate and up" : "product", kernel,
         {dim3(job.most_tiles * strips, job.part_count), kThreads}, job);
}

}  // namespace quern::cuda
