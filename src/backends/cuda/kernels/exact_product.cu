// The CPU's product, bit for bit, on its own panels: see backends/cpu/layout.h, and the sequence
// that opens backends/cpu/kernels/quantized_product.h.
//
// A line of a panel is four columns of 16 rows, which is how the integer tensor cores want them:
// lane 4g + t takes quads t and t + 4 of each 32 columns, for rows g and g + 8. Sums within a block
// are exact, and below 2^29.
#include "backends/cpu/layout.h"
#include "backends/cuda/codebooks.h"
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/chunk.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = cpu::kStripPanels * kWarp;
constexpr int kMostSharing = 8;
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

  /// `item` counts the panels of all tiles.
  QUERN_DEVICE static Share of(const ExactProduct& job, int item, int64_t panel_bytes) {
    constexpr int kPanels = cpu::kStripPanels;
    const ExactProduct::Part& part = job.parts[blockIdx.y];
    const int strips = ceil_div(part.out.width, int{cpu::kStripRows});
    const int index = item / (strips * kPanels);
    const int own = item % (strips * kPanels);
    const Tile tile = job.grouping.tiles[index];
    if (index >= *job.grouping.tile_count || !job.wave.has(tile.group)) return {};
    const int64_t at = part.offset + (own % kPanels * strips + own / kPanels) * panel_bytes;
    return {&part, tile, job.wave.homes[tile.group] + at, own * kPanelRows};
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

/// The `part` of one block for `octets` octets, whose codes are `stride` apart.
template <Format kFormat, int kOctets>
QUERN_DEVICE void multiply_block(const std::byte* block, const uint2* codes, int stride, int octets,
                                 Sums (&parts)[kOctets]) {
  constexpr Scheme scheme = info(kFormat).scheme;
  constexpr int kUnits = cpu::block_columns(scheme) / kUnit;
  const int t = lane_id() % 4;
  const BlockRow<kFormat> rows[] = {{block, lane_id() / 4}, {block, lane_id() / 4 + kHalfPanel}};
  Totals products[kOctets] = {};
  Totals others[kOctets] = {};  // the offsets; or with scales that are floats, the second half
  // One token waits for memory, so it asks for a whole block at once.
#pragma unroll(kOctets == 1 ? 8 : 2)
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
      const uint2 own = codes[octet * stride + unit * kWarp];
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
    const BlockRow<kFormat>& row = rows[i % 4 / 2];
    const auto other = static_cast<float>(others[i / 4][i % 4]);
    float& part = parts[i / 4][i % 4] = row.scale(0) * static_cast<float>(products[i / 4][i % 4]);
    if constexpr (scheme.float_scales) part = fmaf(row.scale(1), other, part);
    if constexpr (scheme.offsets) part = fmaf(-row.offset(), other, part);
  }
}

/// A panel and its tile's activations, block by block.
template <Format kFormat>
struct Blocks {
  static constexpr int kColumns = cpu::block_columns(info(kFormat).scheme);
  static constexpr int kBytes = cpu::BlockLayout(info(kFormat).scheme).bytes;
  /// A grid's results get their power of two at the end.
  static constexpr float kFactor = kIsGrid<kFormat> ? unit_of(info(kFormat).scheme) : 1;

  QUERN_DEVICE Blocks(const ExactProduct& job, int item)
      : in(job.in), count(in.columns / kColumns), share(Share::of(job, item, count * kBytes)) {}

  QUERN_DEVICE int64_t index(int octet, int block) const {
    return int64_t{share.tile.first / kOctet + octet} * count + block;
  }

  template <int kOctets>
  QUERN_DEVICE void multiply(int block, Sums (&parts)[kOctets]) const {
    const uint2* codes = reinterpret_cast<const uint2*>(in.codes) + index(0, block) * kColumns;
    multiply_block<kFormat>(share.panel + block * kBytes, codes + lane_id(), in.columns,
                            ceil_div(share.tile.count, int{kOctet}), parts);
  }

  /// Of places 2t and 2t + 1.
  QUERN_DEVICE float2 scales(int octet, int block) const {
    return as<float2>(in.scales + index(octet, block) * kOctet + lane_id() % 4 * 2);
  }

  /// Sum `i` of a lane.
  QUERN_DEVICE void write(int lane, int i, float sum) const {
    share.write(i / 4 * kOctet + lane % 4 * 2 + i % 2, lane / 4 + i % 4 / 2 * kHalfPanel,
                sum * kFactor);
  }

  const Rounded& in;
  int count;
  Share share;
};

// For many places, a warp has a panel.
template <Format kFormat>
__global__ void __launch_bounds__(kThreads)
    many_kernel(Stamp stamp, const __grid_constant__ ExactProduct job) {
  constexpr int kOctets = kManyPlaces / kOctet;
  begin(stamp);
  const Blocks<kFormat> blocks(job, blockIdx.x * cpu::kStripPanels + warp_id());
  if (blocks.share.panel == nullptr) return;
  prefetch(blocks.share.panel, blocks.count * blocks.kBytes);
  Sums results[kOctets] = {};
#pragma unroll 1
  for (int block = 0; block < blocks.count; ++block) {
    Sums parts[kOctets];
    blocks.multiply(block, parts);
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      if (i / 4 * kOctet >= blocks.share.tile.count) break;
      const float2 pair = blocks.scales(i / 4, block);
      float& result = results[i / 4][i % 4];
      result = fmaf(parts[i / 4][i % 4], i % 2 == 0 ? pair.x : pair.y, result);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) blocks.write(lane_id(), i, results[i / 4][i % 4]);
}

// For few, the wait for memory counts. So several warps share a panel's blocks, and then a thread
// for each result adds them in order.
template <Format kFormat>
__global__ void __launch_bounds__(kMostSharing* kWarp)
    few_kernel(Stamp stamp, const __grid_constant__ ExactProduct job) {
  constexpr int kEach = Blocks<kFormat>::kColumns == kUnit ? 4 : 1;
  __shared__ Sums parts[kMostSharing * kEach][kWarp][1];
  __shared__ float2 scales[kMostSharing * kEach][4];
  begin(stamp);
  const Blocks<kFormat> blocks(job, blockIdx.x);
  if (blocks.share.panel == nullptr) return;
  const int round = blockDim.x / kWarp * kEach;
  const int lane = threadIdx.x / 4 % kWarp;
  const int own = threadIdx.x % 4;
  float result = 0;
#pragma unroll 1
  for (int first = 0; first < blocks.count; first += round) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int turn = warp_id() * kEach + i;
      if (first + turn >= blocks.count) break;
      const float2 pair = blocks.scales(0, first + turn);
      blocks.multiply(first + turn, parts[turn][lane_id()]);
      if (lane_id() < 4) scales[turn][lane_id()] = pair;
    }
    __syncthreads();
    for (int turn = 0; turn < min(round, blocks.count - first); ++turn) {
      result = fmaf(parts[turn][lane][0][own], (&scales[turn][lane % 4].x)[own % 2], result);
    }
    __syncthreads();
  }
  if (threadIdx.x < 4 * kWarp) blocks.write(lane, own, result);
}

// Each sum runs through the columns in order. A lane has one row, and four places of each octet.
__global__ void __launch_bounds__(kThreads)
    float_kernel(Stamp stamp, const __grid_constant__ ExactProduct job) {
  begin(stamp);
  const int columns = job.in.columns;
  const Share share = Share::of(job, blockIdx.x * cpu::kStripPanels + warp_id(),
                                (job.format == Format::F32 ? 4 : 2) * kPanelRows * columns);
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

/// For many places, and for few.
template <Format kFormat>
std::array<Kernel, 2> kernels_of() {
  if constexpr (is_float(kFormat)) {
    return {float_kernel, nullptr};
  } else {
    constexpr Format kAlike = first_alike(kFormat, [](Format of) { return info(of).scheme; });
    return {many_kernel<kAlike>, few_kernel<kAlike>};
  }
}

template <size_t... kIndex>
std::array<Kernel, 2> kernels_for(Format format, std::index_sequence<kIndex...>) {
  return std::array{kernels_of<static_cast<Format>(kIndex)>()...}[static_cast<size_t>(format)];
}

}  // namespace

void multiply_exactly(Queue& queue, const ExactProduct& job) {
  const auto [many, few] = kernels_for(job.format, std::make_index_sequence<kFormats.size()>());
  const std::string_view name = job.part_count == 2 ? "gate and up" : "product";
  const int strips = job.most_tiles * ceil_div(job.parts[0].out.width, cpu::kStripRows);
  if (job.tile_width == kFewPlaces && few != nullptr) {
    const int warps = job.in.columns > 4 * kChunk ? kMostSharing : 4;
    launch(queue, name, few, {dim3(strips * cpu::kStripPanels, job.part_count), warps * kWarp},
           job);
  } else {
    launch(queue, name, many, {dim3(strips, job.part_count), kThreads}, job);
  }
}

}  // namespace quern::cuda
