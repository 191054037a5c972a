#include "backends/cuda/expert_cache.h"

namespace quern::cuda {
namespace {

constexpr const char* kStreaming = "stream the experts";

std::array<WeightId, 3> ids_of(const Experts& op) {
  return {op.weights.gate, op.weights.up, op.weights.down};
}

int block_of(const Tensor& weight) { return cpu::block_columns(info(weight.format).scheme); }

}  // namespace

ExpertCache::ExpertCache(const Plan& plan, const Capacity& capacity, const Weights& weights,
                         int threads, Queue& queue, Memory& memory)
    : plan_(plan), weights_(weights), queue_(queue), host_(plan, capacity, threads, memory) {
  for (int index = 0; const Layer& layer : host_.layers()) {
    index_of_[&layer.op] = index++;
    reserve(layer.op, capacity.rows(plan[layer.op.in]), memory);
  }
  const int64_t homes = host_.layers().size() * kMaxExperts;
  memory.reserve(ordered_homes_, kMaxExperts);
  memory.reserve(streamed_homes_, homes);
  streamed_on_host_ = make_pinned(homes * sizeof(void*));
  first_half_.resize(host_.layers().size());
}

// Copies in flight still read the host's experts.
ExpertCache::~ExpertCache() { cudaStreamSynchronize(copies_.get()); }

void ExpertCache::reserve(const Experts& op, int64_t rows, Memory& memory) {
  const Shape& gate = plan_[op.weights.gate].shape;
  const int64_t slots = rows * plan_[op.routing.ids].width;
  const int64_t places = round_up(most_places(slots, gate.groups), kOctet);
  memory.reserve(grouping_.places, slots);
  memory.reserve(grouping_.tiles, most_tiles(slots, gate.groups, kFewPlaces));
  memory.reserve(grouping_.tile_count, 1);
  for (float** hidden : {&gates_, &ups_}) {
    memory.reserve(*hidden, places * Rows{.width = static_cast<int>(gate.rows)}.pitch());
  }
  memory.reserve(results_, places * Rows{.width = plan_[op.out].width}.pitch());
  for (size_t i = 0; i < rounded_.size(); ++i) {
    const Tensor& weight = plan_[ids_of(op)[i]];
    if (i == 1 && block_of(weight) == block_of(plan_[op.weights.gate])) continue;
    const int64_t count = places * weight.shape.columns;
    memory.reserve(rounded_[i].codes, is_float(weight.format) ? count * sizeof(float) : count);
    if (!is_float(weight.format)) memory.reserve(rounded_[i].scales, count / block_of(weight));
  }
}

void ExpertCache::prepare(const Pass& pass) {
  int questions = 0;
  bool streams = false;
  for (const Layer& layer : host_.layers()) {
    const int rows = plan_[layer.op.in].rows == Value::Rows::Tokens ? pass.tokens : pass.outputs;
    streams |= rows > host_.most_asked(layer.op);
    questions += rows > 0 && rows <= host_.most_asked(layer.op) ? 1 : 0;
  }
  if (streams) list_homes();
  host_.expect(questions);
}

// Waves of one size keep the link busy: a short one would leave it nothing to run ahead with.
int ExpertCache::wave_size(const Layer& layer) const {
  const auto [experts, bytes] = layer.experts.size();
  int missing = 0;
  for (int expert = 0; expert < experts; ++expert) missing += layer.on_device(expert) == nullptr;
  const auto most =
      static_cast<int>(std::min<int64_t>(host_.transit().size() / 2 / bytes, experts));
  return missing == 0 ? 1 : ceil_div(missing, ceil_div(missing, most));
}

void ExpertCache::list_homes() {
  // Earlier passes may still move experts.
  check(cudaStreamSynchronize(queue_.stream), "run a step");
  auto* homes = static_cast<const std::byte**>(streamed_on_host_.get());
  const std::span transit = host_.transit();
  int waves = 0;
  for (int index = 0; const Layer& layer : host_.layers()) {
    const auto [experts, bytes] = layer.experts.size();
    const int size = wave_size(layer);
    int missing = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const std::byte*& home = homes[index * kMaxExperts + expert] = layer.on_device(expert);
      if (home != nullptr) continue;
      home = &transit[(waves + missing / size) % 2 * transit.size() / 2 + missing % size * bytes];
      ++missing;
    }
    first_half_[index++] = waves % 2;
    waves += ceil_div(missing, size);
  }
  check(cudaMemcpyAsync(static_cast<void*>(streamed_homes_), streamed_on_host_.get(),
                        host_.layers().size() * kMaxExperts * sizeof(void*), cudaMemcpyHostToDevice,
                        queue_.stream),
        kStreaming);
}

void ExpertCache::run(const Experts& op, Rows in, Mixing mixing,
                      const std::function<void(const Route&, Rows)>& guess) {
  if (in.count == 0) return;
  const int index = index_of_.at(&op);
  const Slots& slots = mixing.slots;
  const auto places = static_cast<int>(most_places(slots.count(), slots.experts));
  Job job = {
      .layer = host_.layers()[index],
      .slots = slots,
      .places = places,
      .tile_width = 2 * slots.count() <= kFewPlaces * slots.experts ? kFewPlaces : kManyPlaces,
      .results = {results_, places, mixing.out.width}};
  mixing.places = grouping_.places;
  mixing.results = job.results;

  const bool asks = in.count <= host_.most_asked(op);
  if (asks) ask_host(queue_, host_.mailbox(), index, in, slots.ids);
  if (const auto ids = host_.guesses(job.layer, in.count)) guess(*job.layer.next_route, *ids);
  group_slots(queue_, slots, job.tile_width, grouping_);
  for (int i = 0; i < 2; ++i) {
    const int block = block_of(plan_[ids_of(op)[i]]);
    const bool shared = i == 1 && block == job.inputs[0].block;
    job.inputs[i] =
        shared ? job.inputs[0] : Rounded{rounded_[i].codes, rounded_[i].scales, in.width, block};
    if (shared) continue;
    round_activations(queue_,
                      {.slots = slots, .places = mixing.places, .in = in, .out = job.inputs[i]});
  }
  if (asks) {
    const Wave ordered = {ordered_homes_, 0, slots.experts};
    fetch_experts(queue_, host_.mailbox(), slots.experts, job.layer.experts.size().bytes,
                  ordered_homes_);
    multiply(job, ordered);
    mix_with_host(queue_, host_.mailbox(), mixing, ordered);
    transit_is_ordered_ = true;
  } else {
    stream(job, index);
    mix_experts(queue_, mixing);
  }
}

void ExpertCache::stream(const Job& job, int index) {
  Layer& layer = job.layer;
  const auto [experts, bytes] = layer.experts.size();
  const int size = wave_size(layer);
  auto* const* homes = static_cast<std::byte**>(streamed_on_host_.get()) + index * kMaxExperts;
  const auto is_missing = [&](int expert) { return layer.on_device(expert) == nullptr; };
  // The host may have sent an earlier layer's experts into either half.
  if (std::exchange(transit_is_ordered_, false)) {
    for (const Half& half : halves_)
      check(cudaEventRecord(half.freed.get(), queue_.stream), kStreaming);
  }
  int64_t moved = 0;
  Wave wave = {streamed_homes_ + index * kMaxExperts};
  for (int turn = first_half_[index]; wave.end < experts; ++turn) {
    const Half& half = halves_[turn % 2];
    check(cudaStreamWaitEvent(copies_.get(), half.freed.get()), kStreaming);
    wave.first = wave.end;
    for (int room = size; wave.end < experts && (room > 0 || !is_missing(wave.end));) {
      int run = 0;
      while (run < room && wave.end + run < experts && is_missing(wave.end + run)) ++run;
      if (run > 0) {
        check(cudaMemcpyAsync(homes[wave.end], layer.experts.home(wave.end), run * bytes,
                              cudaMemcpyHostToDevice, copies_.get()),
              kStreaming);
      }
      room -= run;
      moved += run;
      wave.end += std::max(run, 1);
    }
    check(cudaEventRecord(half.filled.get(), copies_.get()), kStreaming);
    check(cudaStreamWaitEvent(queue_.stream, half.filled.get()), kStreaming);
    multiply(job, wave);
    check(cudaEventRecord(half.freed.get(), queue_.stream), kStreaming);
  }
  host_.count({.uses = experts, .hits = experts - moved, .bytes_moved = moved * bytes});
}

void ExpertCache::multiply(const Job& job, const Wave& wave) {
  const GatedWeights& ids = job.layer.op.weights;
  const Tensor& down = plan_[ids.down];
  const auto hidden = static_cast<int>(down.shape.columns);
  const auto part = [&](int matrix, const Adjustment& adjustment, Rows out) {
    return ExactProduct::Part{job.layer.experts.offset(matrix),
                              weights_.floats(adjustment.scale).data,
                              weights_.floats(adjustment.bias), out};
  };
  const auto product = [&](Format format, const Rounded& in, const auto&... parts) {
    const int64_t tiles = most_tiles(job.slots.count(), job.slots.experts, job.tile_width);
    multiply_exactly(queue_, {format,
                              {parts...},
                              sizeof...(parts),
                              wave,
                              grouping_,
                              job.tile_width,
                              static_cast<int>(tiles),
                              in});
  };
  const ExactProduct::Part gate = part(0, ids.gate_adjustment, {gates_, job.places, hidden});
  const ExactProduct::Part up = part(1, ids.up_adjustment, {ups_, job.places, hidden});
  if (plan_[ids.gate].format == plan_[ids.up].format) {
    product(plan_[ids.gate].format, job.inputs[0], gate, up);
  } else {
    product(plan_[ids.gate].format, job.inputs[0], gate);
    product(plan_[ids.up].format, job.inputs[1], up);
  }
  const Rounded activated = {rounded_[2].codes, rounded_[2].scales, hidden, block_of(down)};
  round_activations(
      queue_, {job.slots, grouping_.places, gate.out, up.out, ids.activation, wave, activated});
  product(down.format, activated, part(2, ids.down_adjustment, job.results));
}

}  // namespace quern::cuda
