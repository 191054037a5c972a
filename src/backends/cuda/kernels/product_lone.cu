// The product for one token, or for each slot of a few. It gives the bits of product_mma.cu.
//
// Here the time goes into starting and ending. A block takes half of a processor, so that the next
// product's block is already there, with its first weights, when this one ends.
//
// A kernel runs once through its code, and waits wherever it jumps over what it does not need. So
// the usual products have kernels of their own. But on Hopper a layer's kernels must together fit a
// cache of 128 KiB, beyond which their code queues for L2 behind the weights.
#include "backends/cuda/kernels/lone_block.cuh"

namespace quern::cuda {
namespace {

using namespace lone;

/// Otherwise the compiler makes a shared address afresh for each use, from a slow special register.
template <typename T>
QUERN_DEVICE T* in_register(T* shared) {
  const uint32_t address = __shfl_sync(kAllLanes, shared_address(shared), 0);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <Role kRole, int kStaged = 0, bool kOnlyQ4K = false>
__global__ void __launch_bounds__(kThreads, 2)
    lone_kernel(Stamp stamp, const __grid_constant__ Division division,
                const __grid_constant__ Product product) {
  extern __shared__ __align__(128) std::byte shared[];
  if (division.admits_early) admit_next();
  const Block<kRole, kStaged, kOnlyQ4K> block(product, division, as<Desk>(in_register(shared)));
  Ring ring = block.ring();
  const Logits logits = block.logits();

  // The weights are ordered as soon as the experts are known, but never ahead of the rows that the
  // block is waiting for. A gate's one way of staging lets it prepare that before it waits.
  constexpr bool kGate = kRole == Role::Gate;
  const bool settled = block.is_settled();
  if constexpr (kGate) {
    insist_on(logits.own + logits.left);
  } else {
    if (!settled) {
      prefetch_norm(product.operand);
      await_inputs();
      admit_next();
    }
    if (block.has_experts()) {
      block.find_experts(logits);
      if (settled) __syncthreads();
    }
    if (settled) block.fill(ring);
  }
  const auto task = block.task();
  block.stage([&](const auto& read) {
    await_inputs();
    admit_next();
    if constexpr (kGate) block.find_experts(logits);
    read();
    note_time(stamp);
  });
  if (!settled) block.fill(ring);
  block.prefetch_residual();
  block.multiply(task, ring);
  block.write();
}

bool is_q4_k(const Product& product) {
  return product.target_count == 1 && product.targets[0].matrix.format == Format::Q4_K;
}

Role role_of_experts(const Queue& queue, const Product& product, int staged) {
  const Target& target = product.targets[0];
  for (const float* adjustment : {target.scales, target.bias, target.up_scales, target.up_bias}) {
    if (adjustment != nullptr) return product.mixes() ? Role::Any : Role::Usual;
  }
  const Choice& choice = product.choice;
  if (choice.logits.count != 1 || choice.logits.width > kFewExperts || !goes_by_logits(choice)) {
    return Role::Usual;
  }
  if (product.mixes()) return queue.shares_code ? Role::Usual : Role::Mix;
  const bool gates =
      target.matrix.gated && target.activation == Activation::Silu && is_q4_k(product);
  const bool normed = product.operand.norm != nullptr;
  return gates && normed && staged == 1 && !product.slots_settled ? Role::Gate : Role::Usual;
}

Role role_of(const Queue& queue, const Product& product, int staged) {
  for (const Target& target : std::span(product.targets).first(product.target_count)) {
    const Format format = target.matrix.format;
    if (format != Format::Q4_K && format != Format::Q6_K) return Role::Any;
  }
  if (product.slots.experts > 0) return role_of_experts(queue, product, staged);
  if (queue.shares_code) return Role::Usual;
  if (product.operand.norm != nullptr) return Role::Normed;
  return product.targets[0].matrix.gated ? Role::Usual : Role::Plain;
}

auto kernel_for(Role role, const Product& product, int staged) {
  using enum Role;
  switch (role) {
    case Usual: return lone_kernel<Usual>;
    case Plain:
      return staged == 1 && is_q4_k(product) ? lone_kernel<Plain, 1, true> : lone_kernel<Plain>;
    case Normed: return staged == 1 ? lone_kernel<Normed, 1> : lone_kernel<Normed, kMostNormed>;
    case Gate: return lone_kernel<Gate, 1, true>;
    case Mix: return staged <= 2 ? lone_kernel<Mix, 2> : lone_kernel<Mix>;
    default: return lone_kernel<Any>;
  }
}

}  // namespace

bool suits_lone(const Gpu& gpu, const Matrix& matrix, int rows, bool normed) {
  return rows <= (normed ? 1 : kMostMixed) &&
         chunks_to_stage(matrix.chunks, team_bits_for(rows)) <=
             (normed ? kMostNormed : kMostStaged) &&
         rings_at(matrix, rows) + kWarps * Ring::place_bytes(matrix.chunk_bytes) <=
             gpu.shared_bytes;
}

void multiply_lone(Queue& queue, const Product& product) {
  if (product.places == 0) return;
  const Gpu& gpu = queue.gpu;
  const Matrix& matrix = product.targets[0].matrix;
  Division division = divide(gpu, product);
  // Several targets are followed by attention, whose early start would slow a long product.
  division.admits_early =
      product.slots_settled && !queue.settles && (product.target_count == 1 || queue.has_experts);

  // Blocks that start early go where there is most room, and two on one processor would take twice
  // as long. So each processor gets a block, which leaves room for just one of the next product;
  // and after any other kernel, a block asks for so much that two do not fit.
  Grid grid = {dim3(division.blocks.value()), kThreads, size_rings(gpu, product, division)};
  if (gpu.overlaps && division.blocks.value() <= gpu.processors) {
    grid.blocks.x = gpu.processors;
    if (!queue.half_full) {
      grid.shared_bytes = std::max(grid.shared_bytes, half_of_shared(gpu) + kMargin);
    }
  }
  const int staged = chunks_to_stage(matrix.chunks, division.team_bits);
  const Role role = role_of(queue, product, staged);
  launch(queue, matrix.gated ? "gated product" : "product", kernel_for(role, product, staged), grid,
         division, product);
  queue.half_full = true;
  if (product.slots.experts > 0) queue.shares_code = role == Role::Usual;
}

}  // namespace quern::cuda
