// A block of product_lone.cu. It stages its rows itself, each warp streams a run of parts that lie
// side by side, and they meet once:
//
//             | split 0 | split 1 | split 2 | split 3 |
//   panel 0   |      warp 0       |      warp 1       |   -> added left to right
//   panel 1   | warp 2  | warp 3  | warp 4  | warp 5  |
//
// A block has some panels of one target, for one place: a token or a slot. One that mixes has all
// slots of a token, and a team of warps for each.
#pragma once

#include "backends/cuda/kernels/choice.cuh"
#include "backends/cuda/kernels/division.cuh"
#include "backends/cuda/kernels/warp_product.cuh"

namespace quern::cuda::lone {

/// What a block asks for in L2 as soon as it has chosen its expert. More delays its own rows.
constexpr int kAskedBytes = 32 << 10;

/// What a block knows of its product as it is compiled.
enum class Role {
  Any,
  Usual,   ///< Q4_K and Q6_K, with no scales or biases for experts that it mixes
  Plain,   ///< of those, with no experts, norm or gate
  Normed,  ///< with no experts, after a norm
  Gate,    ///< Q4_K with a norm and SiLU, for one token's few experts, scored just before
  Mix,     ///< the product after that
};

/// Each warp stages up to `kStaged` chunks. For 0, there is code for every number.
template <Role kRole, int kStaged, bool kOnlyQ4K>
class Block {
 public:
  QUERN_DEVICE Block(const Product& product, const Division& division, Desk& desk)
      : product_(product), division_(division), desk_(desk), warp_(uniform_warp_id()) {
    const int index = division.blocks.remainder(blockIdx.x);
    place_ = kGeneral || kRole == Role::Gate ? division.runs.quotient(index) : 0;
    const int run = index - place_ * division.runs.value();
    constexpr int kTargets = kRouted ? 1 : Product::kMostTargets;
    which_ = 0;
#pragma unroll
    for (int i = 0; i < kTargets - 1; ++i) which_ += run >= division.run_ends[i];
    first_panel_ = (run - (which_ > 0 ? division.run_ends[which_ - 1] : 0)) * division.panels_each;
    panels_ = min(division.panels_each, matrix().panels - first_panel_);

    const int parts = slot() < slots_each() ? panels_ << division.split_bits : 0;
    const int each = (parts << team_bits()) / kWarps;
    const int more = parts - each * team_warps();
    first_part_ = member() * each + min(member(), more);
    end_part_ = first_part_ + each + (member() < more);
  }

  QUERN_DEVICE bool has_experts() const { return kGeneral ? product_.slots.experts > 0 : kRouted; }
  QUERN_DEVICE bool is_settled() const {
    return kGeneral ? product_.slots_settled : kRole != Role::Gate;
  }
  QUERN_DEVICE Logits logits() const { return {product_.choice, token()}; }

  QUERN_DEVICE Ring ring() const {
    const int depth = division_.depths[which_];
    const int at = division_.rings_at + warp_ * depth * Ring::place_bytes(matrix().chunk_bytes);
    return {&as<std::byte>(&desk_) + at, depth, matrix().chunk_bytes,
            chunks_before(end_part_) - chunks_before(first_part_)};
  }

  /// A slot with no expert multiplies the first, and its result is dropped.
  QUERN_DEVICE void fill(Ring& ring) const {
    if (first_part_ == end_part_) return;
    const int expert = has_experts() ? max(desk_.experts[slot()], 0) : 0;
    const int bytes = matrix().chunk_bytes;
    ring.fill(matrix().panel(expert, first_panel_) + chunks_before(first_part_) * bytes, bytes);
  }

  /// The last warp does this, since it has the least to stage.
  QUERN_DEVICE void find_experts(Logits logits) const {
    if (warp_ < kWarps - 1) return;
    const int slot = place_ - token() * division_.places_each.value();
    if (kRouted || product_.choice.logits.data != nullptr) {
      constexpr int kMost = kRouted ? kFewExperts : kMostOwnExperts;
      with_at_least<kFewExperts, kMost>(product_.slots.experts, [&]<int kExperts>() {
        Chooser<kExperts, kRouted> chooser(product_.choice, logits, mixes());
        const int expert = chooser.fill(slot + slots_each());
        if (mixes()) return chooser.write(desk_.experts, desk_.weights);
        if (lane_id() == 0) desk_.experts[0] = expert;
        prefetch(matrix().panel(expert, first_panel_),
                 min(kAskedBytes, int(panels_ * matrix().panel_bytes())), passing_through());
      });
    } else if (lane_id() < slots_each()) {
      desk_.experts[lane_id()] = expert_of(product_.slots, token(), slot + lane_id());
      if (mixes()) {
        desk_.weights[lane_id()] = __ldcg(&product_.slot_weights[token()][lane_id()]);
      }
    }
  }

  /// Calls `await(read)`, which must call `read()` once the rows are ready.
  template <typename Await>
  QUERN_DEVICE void stage(const Await& await) const {
    const int each = chunks_to_stage(chunks(), team_bits());
    if constexpr (kStaged > 0) {
      stage_rows<kNormed, kStaged>(await);
    } else if (kGeneral ? product_.operand.norm != nullptr : kNormed) {
      with_at_least<1, kMostNormed>(each, [&]<int kEach>() { stage_rows<true, kEach>(await); });
    } else {
      with_at_least<1, kMostStaged>(each, [&]<int kEach>() { stage_rows<false, kEach>(await); });
    }
  }

  /// What a warp multiplies, in bytes from the start of the desk.
  struct Task {
    int parts;
    int format;
    int row;       ///< staged
    int first;     ///< the first chunk of the row that the warp needs
    int progress;  ///< chunks × splits before that
    int results;
  };

  QUERN_DEVICE Task task() const {
    const int row = sizeof(Desk) + slot() * chunks() * kStagedBytes;
    const int split = first_part_ & (product_.splits - 1);
    const int result = (slot() * division_.panels_each << division_.split_bits) + first_part_;
    return {at_once(end_part_ - first_part_),
            at_once(int(matrix().format)),
            at_once(row),
            at_once(row + chunks_before(split) * kStagedBytes),
            at_once(chunks() * split),
            at_once((result * kPanelRows + lane_id() / 4) * sizeof(float))};
  }

  QUERN_DEVICE void multiply(Task task, Ring& ring) const {
    if (task.parts == 0) return;
    std::byte* desk = &as<std::byte>(&desk_);
    const auto format = Format(task.format);
    with_own_format(format, [&]<Format kFormat>() {
#pragma unroll 1
      do {
        Sums total[1] = {};
        task.progress += chunks();
        const int end = task.row + (task.progress >> division_.split_bits) * kStagedBytes;
#pragma unroll 1
        do {
          ring.take(chunk_bytes<kFormat>(format), [&](const std::byte* chunk) {
            add_chunk<kFormat>(format, Shared(), chunk, Activations<1>{desk + task.first}, total);
          });
        } while ((task.first += kStagedBytes) < end);
        float* results = &as<float>(desk + task.results);
        if (lane_id() % 4 == 0) {
          results[0] = total[0][0];
          results[kHalfPanel] = total[0][2];
        }
        task.results += kPanelRows * sizeof(float);
        if (task.progress == chunks() << division_.split_bits) {
          task.progress = 0;
          task.first = task.row;
        }
      } while (--task.parts > 0);
    });
  }

  /// The last warps write first, since they have the least to multiply.
  QUERN_DEVICE unsigned first_row() const { return (kWarps - 1 - warp_) * kWarp + lane_id(); }

  QUERN_DEVICE void prefetch_residual() const {
    if (warp_ < kWarps - 1 || !has_residual()) return;
    const int row = min(first_panel_ * kPanelRows + lane_id(), matrix().rows - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(target().residual[place_] + row));
  }

  /// Where one of the block's rows goes, and what is done to it. Adding -0 changes no bit.
  struct Outlet {
    float* out = nullptr;
    int row = 0;
    Adjuster adjust;  ///< unless the block mixes
    float residual = -0.0F;
  };

  QUERN_DEVICE Outlet outlet(unsigned index) const {
    const Target& own = target();
    const bool gated = is_gated();
    const bool up = gated && index % kPanelRows >= kHalfPanel;
    const int row = (first_panel_ + index / kPanelRows) * (gated ? kHalfPanel : kPanelRows) +
                    index % kPanelRows - up * kHalfPanel;
    const int group = has_experts() && !mixes() ? desk_.experts[0] : 0;
    // The rows that fill up a gated panel are the zeros that fill up its result.
    if (index >= panels_ * kPanelRows || (!gated && row >= own.matrix.rows) || group < 0) return {};
    Outlet outlet = {up ? nullptr : own.out[place_] + row, row};
    if (!kRouted) outlet.adjust = Adjuster::of(own, group, row, up);
    if (has_residual()) outlet.residual = own.residual[place_][row];
    return outlet;
  }

  /// As `write_results` and `mix_experts` do it, with a thread for each row. All that can be done
  /// before the block meets is done then.
  QUERN_DEVICE void write() const {
    const Target& own = target();
    if ((kWarps - 1 - warp_) * kWarp >= panels_ * kPanelRows ||
        blockIdx.x >= division_.blocks.value()) {
      meet();
    } else if (mixes()) {
      write_mixed();
    } else if (is_gated()) {
      const auto activation = kRouted ? Activation::Silu : Activation(at_once(int(own.activation)));
      write_rows([&](const float* parts, const Outlet& to) {
        const float result = to.adjust(sum_of_splits(parts), desk_.scales[0]);
        return activated(activation, result, __shfl_down_sync(kAllLanes, result, kHalfPanel));
      });
    } else {
      const float scale = own.scale;
      const float share = own.shares != nullptr ? own.shares[place_] : 1;
      write_rows([&](const float* parts, const Outlet& to) {
        return to.adjust(sum_of_splits(parts), desk_.scales[0]) * scale * share + to.residual;
      });
    }
  }

 private:
  static constexpr bool kGeneral = kRole == Role::Any || kRole == Role::Usual;
  static constexpr bool kRouted = kRole == Role::Gate || kRole == Role::Mix;
  static constexpr bool kNormed = kRole == Role::Normed || kRole == Role::Gate;
  static constexpr bool kMayMix = kGeneral || kRole == Role::Mix;

  QUERN_DEVICE bool is_gated() const {
    return kGeneral || kRole == Role::Normed ? matrix().gated : kRole == Role::Gate;
  }
  QUERN_DEVICE bool has_residual() const {
    return kRole != Role::Gate && target().residual.data != nullptr;
  }
  QUERN_DEVICE bool mixes() const { return kGeneral ? product_.mixes() : kMayMix; }
  QUERN_DEVICE int slots_each() const { return kMayMix ? division_.slots_each : 1; }
  QUERN_DEVICE int team_bits() const { return kMayMix ? division_.team_bits : 0; }
  QUERN_DEVICE int team_warps() const { return kWarps >> team_bits(); }

  template <typename Body>
  QUERN_DEVICE static void with_own_format(Format format, const Body& body) {
    if constexpr (kRole == Role::Any) {
      with_format(format, body);
    } else if (kOnlyQ4K || format == Format::Q4_K) [[likely]] {
      body.template operator()<Format::Q4_K>();
    } else {
      body.template operator()<Format::Q6_K>();
    }
  }

  QUERN_DEVICE const Target& target() const { return product_.targets[which_]; }
  QUERN_DEVICE const Matrix& matrix() const { return target().matrix; }
  QUERN_DEVICE int chunks() const { return product_.targets[0].matrix.chunks; }
  QUERN_DEVICE int chunks_before(int part) const { return chunks() * part >> division_.split_bits; }
  QUERN_DEVICE int token() const { return kGeneral ? division_.places_each.quotient(place_) : 0; }
  QUERN_DEVICE int slot_of(int warp) const { return warp & ((1 << team_bits()) - 1); }
  /// The warp's slot among the block's, and its number in that slot's team.
  QUERN_DEVICE int slot() const { return slot_of(warp_); }
  QUERN_DEVICE int member() const { return warp_ >> team_bits(); }

  /// As stage.cu does it, but for all of the block's rows at once, and in one pass.
  template <bool kNorm, int kEach, typename Await>
  QUERN_DEVICE void stage_rows(const Await& await) const {
    const Operand& operand = product_.operand;
    const int first = slot() < slots_each() ? member() : chunks();
    const bool own_row = kGeneral ? product_.row_for_each_slot : kMayMix;
    const int column = first * kChunk + MmaOrder::column(0);
    const float* row =
        at_once(operand.rows[own_row ? place_ * slots_each() + slot() : token()] + column);
    const int left = at_once(int(operand.rows.pitch()) - column);
    // Chunks beyond the row are zeros that go nowhere: a branch would keep the rest from
    // overlapping.
    const auto for_each_chunk = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) body(i, first + i * team_warps());
    };
    const auto read = [&](Eight(&to)[kEach], const float* from) {
      for_each_chunk([&](int i, int) {
        to[i] = read_eight(from, i * team_warps() * kChunk, kChunk / 2, left);
      });
    };

    Eight weights[kEach];
    Eight x[kEach];
    if constexpr (kNorm) read(weights, operand.norm + column);
    const int own = at_once((slot() * chunks() + first) * kStagedBytes);
    if constexpr (!kGeneral) insist_on(row + left);
    await([&] { read(x, row); });
    float peak = 0;
    float squares[kEach] = {};
    for_each_chunk([&](int i, int) {
      if constexpr (kNorm) squares[i] = x[i].weigh(weights[i]);
      peak = fmaxf(peak, x[i].peak());
    });
    const uint32_t warp_peak = __reduce_max_sync(kAllLanes, __float_as_uint(peak));
    if (lane_id() == 0) desk_.peaks[warp_] = warp_peak;
    __syncthreads();

    const Shrink shrink(slot_of(lane_id()) == slot() ? desk_.peaks[lane_id() % kWarps] : 0);
    if (first < chunks()) {
      Narrowed narrowed[kEach];
      for_each_chunk([&](int i, int) {
        if constexpr (kNorm) squares[i] = across_lanes(squares[i], Sum());
        narrowed[i] = x[i].template narrow<MmaOrder>(shrink.factor());
      });
      for_each_chunk([&](int i, int chunk) {
        if (chunk >= chunks()) return;
        MmaOrder::write_lone(narrowed[i], desk_.staged() + own + i * team_warps() * kStagedBytes);
        if (kNorm && lane_id() == 0) desk_.squares[chunk] = squares[i];
      });
    }
    // The last of a team has the fewest parts.
    const bool last = member() == team_warps() - 1;
    if (!kNorm && last && lane_id() == 0) desk_.scales[slot()] = shrink.undo();
    __syncthreads();
    if (!kNorm || !last) return;
    const float scale = shrink.undo(operand, lane_id() < chunks() ? desk_.squares[lane_id()] : 0);
    if (lane_id() == 0) desk_.scales[0] = scale;
  }

  QUERN_DEVICE float sum_of_splits(const float* parts) const {
    float sum = parts[0];
#pragma unroll
    for (int split = 1; split < Product::kWarps; ++split) {
      sum += split < product_.splits ? parts[split * kPanelRows] : -0.0F;
    }
    return sum;
  }

  template <typename ResultOf>
  QUERN_DEVICE void write_rows(const ResultOf& result_of) const {
    unsigned index = first_row();
#pragma unroll 1
    do {
      const Outlet to = outlet(index);
      const int panel = min(int(index / kPanelRows), panels_ - 1);
      const int at = at_once((panel << division_.split_bits) * kPanelRows + index % kPanelRows);
      if (index < kThreads) meet();
      const float result = result_of(&desk_.results[0][0] + at, to);
      if (to.out != nullptr) *to.out = result;
      index += kThreads;
    } while (index / kWarp * kWarp < panels_ * kPanelRows);
  }

  QUERN_DEVICE void write_mixed() const {
    if (warp_ == kWarps - 1 && first_panel_ == 0) publish_choice();
    const int stride = (division_.panels_each << division_.split_bits) * kPanelRows;
    const float scale = target().scale;
    const bool adjusted =
        kRole == Role::Any && at_once(target().scales != nullptr || target().bias != nullptr);
    write_rows([&](const float* parts, const Outlet& to) {
      // Slots beyond the last read it again, so that nothing branches.
      const int last = slots_each() - 1;
      float results[kMostMixed];
#pragma unroll
      for (int slot = 0; slot < kMostMixed; ++slot) results[slot] = parts[min(slot, last) * stride];
#pragma unroll 1
      for (int split = 1; split < product_.splits; ++split) {
#pragma unroll
        for (int slot = 0; slot < kMostMixed; ++slot) {
          results[slot] += parts[min(slot, last) * stride + split * kPanelRows];
        }
      }
      float sum = 0;
#pragma unroll
      for (int slot = 0; slot < kMostMixed; ++slot) {
        const int expert = slot <= last ? desk_.experts[slot] : -1;
        const Adjuster adjust =
            adjusted ? Adjuster::of(target(), max(expert, 0), to.row, false) : Adjuster();
        const float more =
            fmaf(desk_.weights[slot], adjust(results[slot], desk_.scales[slot]), sum);
        sum = expert >= 0 ? more : sum;
      }
      return fmaf(scale, sum, to.residual);
    });
  }

  /// Later operations may read the choice too.
  QUERN_DEVICE void publish_choice() const {
    const Choice& choice = product_.choice;
    if (lane_id() >= choice.ids.width) return;
    choice.ids[place_][lane_id()] = __int_as_float(desk_.experts[lane_id()]);
    choice.weights[place_][lane_id()] = desk_.weights[lane_id()];
  }

  const Product& product_;
  const Division& division_;
  Desk& desk_;
  int warp_;
  int place_;
  int which_;  ///< target
  int first_panel_;
  int panels_;
  int first_part_;  ///< the warp's, among those of its slot
  int end_part_;
};

}  // namespace quern::cuda::lone
