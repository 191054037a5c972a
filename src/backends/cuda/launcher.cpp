#include "backends/cuda/launcher.h"

#include <algorithm>

namespace quern::cuda {
namespace {

/// In one launch of attention. It bounds the memory for the parts of split tokens.
constexpr int kMostSpans = 64;

template <typename Op>
const Op* find(const std::map<size_t, const Op*>& fused, size_t operation) {
  const auto found = fused.find(operation);
  return found != fused.end() ? found->second : nullptr;
}

}  // namespace

Launcher::Launcher(const Plan& plan, const Capacity& capacity, const Weights& weights,
                   const Pools& pools, ExpertCache* cache, Queue& queue, Memory& memory)
    : plan_(plan),
      weights_(weights),
      pools_(pools),
      cache_(cache),
      queue_(queue),
      fusion_(plan, cache != nullptr),
      products_(queue) {
  queue_.has_experts = !fusion_.routes.empty();
  BufferAssignment assignment = assign_buffers(plan, fusion_.late_reads);
  buffer_of_ = std::move(assignment.buffer_of);
  for (const Value& value : assignment.buffers) {
    buffers_.push_back({nullptr, capacity.rows(value), value.width});
  }
  for (Rows& each : buffers_) memory.reserve(each.data, each.count * each.pitch());

  for (const size_t conv : fusion_.nets) {
    const int key_heads = std::get<DeltaScan>(plan.operations[conv + 1]).heads.key_heads;
    memory.reserve(net_readers_[conv], int64_t{capacity.slots} * key_heads);
  }
  for (const Operation& operation : plan.operations) {
    std::visit([&](const auto& op) { this->reserve(op, memory); }, operation);
  }
}

void Launcher::load() const {
  for (const auto& [on_host, on_device] : frequencies_) {
    if (on_host.empty()) continue;
    check(cudaMemcpy(on_device, on_host.data(), std::span(on_host).size_bytes(),
                     cudaMemcpyHostToDevice),
          "take the weights");
  }
}

void Launcher::run(const Pass& pass, const StepView& step) {
  pass_ = pass;
  step_ = step;
  // One token's weights wait in shared memory. Several tokens' activations are read through L1.
  queue_.shared_percent = pass.tokens == 1 ? 100 : 70;
  for (size_t index = 0; index < plan_.operations.size(); ++index) {
    queue_.operation = static_cast<int>(index);
    std::visit([this](const auto& op) { run(op); }, plan_.operations[index]);
    index += starts_net(index) ? 3 : fusion_.gates.contains(index) ? 1 : 0;
  }
}

void Launcher::reserve(const Linear& op, Memory& memory) {
  targets_.reserve(op.projections.size());
  products_.reserve(memory, weights_.matrix(op.projections[0].weight), buffer(op.in).count);
}

void Launcher::reserve(const HeadLinear& op, Memory& memory) {
  products_.reserve_heads(memory, weights_.matrix(op.weight), buffer(op.in).count);
}

void Launcher::reserve(const Ffn& op, Memory& memory) {
  if (op.share) memory.reserve(shares_, buffer(op.in).count);
  products_.reserve(memory, weights_.targets(op.weights), buffer(op.in).count, 0);
}

void Launcher::reserve(const Route& op, Memory& memory) {
  const Rows logits = {.count = std::max(buffer(op.in).count, ExpertHost::kMostGuessed),
                       .width = weights_.floats(op.router).count};
  memory.reserve(router_logits_, logits.count * logits.pitch());
}

void Launcher::reserve(const Experts& op, Memory& memory) {
  if (cache_ != nullptr)
    return memory.reserve(guessed_weights_, ExpertHost::kMostGuessed * kMaxExperts);
  products_.reserve(memory, weights_.targets(op.weights), buffer(op.in).count,
                    plan_[op.routing.ids].width);
}

void Launcher::reserve(const RopeStore& op, Memory& memory) {
  memory.reserve(frequencies_[op.rope.frequencies], std::ssize(op.rope.frequencies));
}

void Launcher::reserve(const Attention& op, Memory& memory) {
  const Attending job = attending(op);
  memory.reserve(partials_, most_partials(op) * job.heads * job.partial_floats());
}

void Launcher::reserve(const Sample& op, Memory& memory) {
  drawing_.logits = buffer(op.logits);
  const int64_t segments = int64_t{drawing_.logits.count} * drawing_.segments();
  memory.reserve(drawing_.orders, segments * kSegment);
  memory.reserve(drawing_.leaders, segments);
  memory.reserve(drawing_.candidates, segments * kSegment);
}

void Launcher::run(const Embed& op) {
  embed(queue_, step_, weights_.matrix(op.table), op.scale, rows(op.out));
}

void Launcher::run(const Norm& op) {
  if (!fusion_.norms.contains(op.out)) norm(queue_, norming(queue_.operation));
}

// Matrices of floats go apart, or the others would have to take their slower kernels too.
void Launcher::run(const Linear& op) {
  for (const bool floats : {false, true}) {
    targets_.clear();
    for (const auto& [weight, bias, residual, out] : op.projections) {
      if (is_float(plan_[weight].format) != floats) continue;
      targets_.push_back({weights_.matrix(weight), rows(out), weights_.floats(bias).data,
                          rows(residual.value), residual.scale});
    }
    products_.linear(phase_of(op.in), operand(op.in), targets_);
  }
}

void Launcher::run(const HeadLinear& op) {
  products_.heads(phase_of(op.in), rows(op.in), weights_.matrix(op.weight), op.passed,
                  rows(op.out));
}

void Launcher::run(const Ffn& op) {
  const Route* route = find(fusion_.early_scores, queue_.operation);
  if (route != nullptr || op.share) score_experts(queue_, scoring(route, &op));
  GatedTargets targets = weights_.targets(op.weights);
  targets.down.out = rows(op.out);
  targets.down.residual = rows(op.residual.value);
  targets.down.scale = op.residual.scale;
  targets.down.shares = op.share ? shares_ : nullptr;
  products_.ffn(phase_of(op.in), operand(op.in), targets);
}

void Launcher::run(const Route& op) {
  if (!fusion_.early_scores.contains(queue_.operation - 1)) {
    score_experts(queue_, scoring(&op, nullptr));
  }
  if (!fusion_.routes.contains(queue_.operation + 1)) choose_experts(queue_, choice(op));
}

void Launcher::run(const Experts& op) {
  const auto experts = static_cast<int>(plan_[op.weights.gate].shape.groups);
  const Mixing mixing = {.slots = {rows(op.routing.ids), experts},
                         .weights = rows(op.routing.weights),
                         .residual = rows(op.residual.value),
                         .scale = op.residual.scale,
                         .out = rows(op.out)};
  if (cache_ != nullptr) {
    return cache_->run(op, rows(op.in), mixing, [this, &op](const Route& route, Rows ids) {
      guess(route, rows(op.in), ids);
    });
  }
  std::optional<OpenChoice> open;
  if (const Route* route = find(fusion_.routes, queue_.operation)) {
    open = {choice(*route), fusion_.early_scores.contains(queue_.operation - 2)};
  }
  products_.experts(phase_of(op.in), operand(op.in), weights_.targets(op.weights), mixing, open);
}

void Launcher::run(const RopeStore& op) {
  if (rotation_within(queue_.operation + 1) == nullptr) rope_store(queue_, rotation(op));
}

void Launcher::run(const Attention& op) {
  const RopeStore* own = rotation_within(queue_.operation);
  const Rotation within = own != nullptr ? rotation(*own) : Rotation{};
  Attending job = attending(op);
  if (const Pointwise* gate = find(fusion_.gates, queue_.operation)) {
    job.gate = rows(gate->right);
    job.out = rows(gate->out);
  }
  for (int first = 0; first < pass_.spans; first += kMostSpans) {
    job.step.spans = step_.spans + first;
    job.spans = std::min(kMostSpans, pass_.spans - first);
    if (pass_.phase == Phase::Prompt) {
      attend_prompt(queue_, job);
    } else {
      attend_generated(queue_, job, own != nullptr ? &within : nullptr);
    }
  }
}

void Launcher::run(const Conv& op) {
  const size_t index = queue_.operation;
  const Convolving job = {rows(op.in), weights_.floats(op.weight), pools_[op.state], rows(op.out)};
  if (starts_net(index)) {
    const Scanning scan = scanning(std::get<DeltaScan>(plan_.operations[index + 1]));
    delta_net(queue_, runs(), {job, scan, norming(index + 2), net_readers_.at(index)});
  } else {
    convolve(queue_, runs(), job);
  }
}

void Launcher::run(const DeltaScan& op) { delta_scan(queue_, runs(), scanning(op)); }

void Launcher::run(const Pointwise& op) {
  pointwise(queue_, op, rows(op.left), rows(op.right), rows(op.out));
}

void Launcher::run(const SelectRows& op) { select_rows(queue_, step_, rows(op.in), rows(op.out)); }

void Launcher::run(const Sample& op) {
  drawing_.step = step_;
  drawing_.logits = rows(op.logits);
  rank_tokens(queue_, drawing_);
  draw_tokens(queue_, drawing_);
}

Rows Launcher::rows(std::optional<ValueId> id) const {
  if (!id) return {};
  const Rows all = buffer(*id);
  return plan_[*id].rows == Value::Rows::Tokens
             ? Rows{all[pass_.first_token], pass_.tokens, all.width}
             : Rows{all[pass_.first_output], pass_.outputs, all.width};
}

Operand Launcher::operand(ValueId id) const {
  const auto folded = fusion_.norms.find(id);
  if (folded == fusion_.norms.end()) return {rows(id)};
  const Norm& op = *folded->second;
  return {rows(op.in), weights_.floats(op.weight).data, op.epsilon};
}

// A prompt has few output rows, so they take the kernels for few tokens.
Phase Launcher::phase_of(ValueId id) const {
  return plan_[id].rows == Value::Rows::Tokens ? pass_.phase : Phase::Generation;
}

Scoring Launcher::scoring(const Route* route, const Ffn* shared) const {
  Scoring job = {operand(route != nullptr ? route->in : shared->in)};
  if (route != nullptr) {
    job.router = weights_.floats(route->router);
    job.bias = weights_.floats(route->bias).data;
    job.logits = choice(*route).logits;
  }
  if (shared != nullptr) {
    job.share = weights_.floats(shared->share).data;
    job.shares = shares_;
  }
  return job;
}

Choice Launcher::choice(const Route& op) const {
  return {.logits = {router_logits_, rows(op.in).count, weights_.floats(op.router).count},
          .softmax = op.scoring == Route::Scoring::Softmax,
          .bias = weights_.floats(op.selection_bias).data,
          .groups = op.groups,
          .groups_used = op.groups_used,
          .renormalize = op.renormalize,
          .scale = op.scale,
          .ids = rows(op.out.ids),
          .weights = rows(op.out.weights)};
}

void Launcher::guess(const Route& op, Rows in, Rows ids) {
  Choice job = choice(op);
  job.logits.count = in.count;
  job.ids = ids;
  job.weights = {guessed_weights_, ids.count, ids.width};
  score_experts(queue_,
                {{in}, weights_.floats(op.router), weights_.floats(op.bias).data, job.logits});
  choose_experts(queue_, job);
}

Norming Launcher::norming(size_t index) const {
  const auto& op = std::get<Norm>(plan_.operations[index]);
  const Pointwise* gate = find(fusion_.gates, index);
  const Rows weight = weights_.floats(op.weight);
  return {.in = {rows(op.in), weight.data, op.epsilon},
          .stretch = weight.width,
          .residual = rows(op.residual.value),
          .scale = op.residual.scale,
          .gate = gate != nullptr ? rows(gate->right) : Rows(),
          .out = rows(gate != nullptr ? gate->out : op.out)};
}

Scanning Launcher::scanning(const DeltaScan& op) const {
  return {.heads = op.heads,
          .in = rows(op.in),
          .decay = rows(op.decay),
          .strength = rows(op.strength),
          .rate = weights_.floats(op.rate).data,
          .decay_bias = weights_.floats(op.decay_bias).data,
          .epsilon = op.epsilon,
          .states = pools_[op.state],
          .out = rows(op.out)};
}

Rotation Launcher::rotation(const RopeStore& op) const {
  return {.step = step_,
          .queries = rows(op.queries),
          .keys = rows(op.keys),
          .values = rows(op.values),
          .query_norm = weights_.floats(op.query_norm).data,
          .key_norm = weights_.floats(op.key_norm).data,
          .epsilon = op.epsilon,
          .frequencies = frequencies_.at(op.rope.frequencies),
          .pairs = static_cast<int>(op.rope.frequencies.size()),
          .adjacent = op.rope.pairing == Rope::Pairing::Adjacent,
          .magnitude = op.rope.magnitude,
          .cache = pools_[op.cache],
          .out = rows(op.out)};
}

int Launcher::most_splits(const Attention& op) const {
  const Pages& cache = pools_[op.cache];
  const int group = plan_[op.queries].width / cache.key_dim / cache.heads;
  const int blocks = cache.heads * ceil_div(group, kBlockQueries);
  const int splits = std::clamp(queue_.gpu.processors / blocks, 1, kMostSplits);
  if (op.window == 0) return splits;
  return std::min(splits, ceil_div(ceil_div(op.window - 1, kPageTokens) + 1, kPagesPerSplit));
}

int64_t Launcher::most_partials(const Attention& op) const {
  return int64_t{std::min(buffer(op.queries).count, kMostSpans)} * most_splits(op);
}

Attending Launcher::attending(const Attention& op) const {
  const Pages& cache = pools_[op.cache];
  int splits = pass_.deep() ? most_splits(op) : 1;
  if (pass_.phase == Phase::Prompt) {
    const int64_t segments = ceil_div(pass_.most_pages, kSegmentPositions / kPageTokens);
    splits = segments * pass_.tokens <= most_partials(op) ? static_cast<int>(segments) : 1;
  }
  return {.step = step_,
          .longest_span = pass_.longest_span,
          .queries = rows(op.queries),
          .cache = cache,
          .heads = plan_[op.queries].width / cache.key_dim,
          .scale = op.scale,
          .window = op.window,
          .soft_cap = op.soft_cap,
          .slopes = weights_.floats(op.slopes).data,
          .sinks = weights_.floats(op.sinks).data,
          .out = rows(op.out),
          .most_splits = splits,
          .partials = splits > 1 ? partials_ : nullptr};
}

const RopeStore* Launcher::rotation_within(size_t operation) const {
  const bool lone_tokens = pass_.phase == Phase::Generation && pass_.longest_span == 1;
  return lone_tokens ? find(fusion_.rotations, operation) : nullptr;
}

bool Launcher::starts_net(size_t operation) const {
  return pass_.phase == Phase::Generation && fusion_.nets.contains(operation);
}

}  // namespace quern::cuda
