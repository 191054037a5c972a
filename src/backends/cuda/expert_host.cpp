#include "backends/cuda/expert_host.h"

#include "backends/cpu/tiers.h"
#include "backends/cuda/step_table.h"
#include "base/stopwatch.h"

namespace quern::cuda {
namespace {

const Route* route_of(const Plan& plan, const Experts& op) {
  for (const Operation& operation : plan.operations) {
    const auto* route = std::get_if<Route>(&operation);
    if (route != nullptr && route->out.ids == op.routing.ids) return route;
  }
  return nullptr;
}

const cpu::Tier& best_tier() {
  return *std::ranges::find(cpu::tiers(), true, &cpu::Tier::available);
}

}  // namespace

const std::byte* ExpertHost::Layer::on_device(int expert) const {
  const std::optional<int> place = residency.place_of(expert);
  return place ? places + *place * experts.size().bytes : nullptr;
}

// The portable kernels have no FMA.
bool ExpertHost::is_possible() { return best_tier().name != "portable"; }

ExpertHost::ExpertHost(const Plan& plan, const Capacity& capacity, int threads, Memory& memory)
    : plan_(plan), pool_(threads), products_(*best_tier().kernels, pool_) {
  std::vector<ExpertLayer> sizes;
  int64_t slots = 0;
  int64_t inputs = 0;
  int64_t results = 0;
  for (const Experts* op : experts_of(plan)) {
    if (const Route* route = route_of(plan, *op); route != nullptr && !layers_.empty()) {
      Layer& before = layers_.back();
      if (plan[before.op.in].width == plan[route->in].width) before.next_route = route;
    }
    const cpu::LooseExperts& experts = layers_.emplace_back(plan, *op).experts;
    sizes.push_back(experts.size());
    const int64_t rows = std::min(capacity.rows(plan[op->in]), most_asked(*op));
    const int64_t each = plan[op->routing.ids].width;
    products_.reserve(experts.matrices(), rows, each);
    slots = std::max(slots, rows * each);
    inputs = std::max(inputs, rows * plan[op->in].width);
    results = std::max(results, rows * each * plan[op->out].width);
  }
  pin(mailbox_.signals, 1);
  pin(mailbox_.ids, slots);
  pin(mailbox_.in, inputs);
  pin(mailbox_.homes, kMaxExperts);
  pin(mailbox_.fetches, kMaxExperts);
  pin(mailbox_.results, results);
  pin(guesses_, kMostGuessed * kMaxExperts);
  memory.reserve(mailbox_.question, 1);
  used_.reserve(kMostGuessed * kMaxExperts);
  misses_.reserve(kMaxExperts);
  own_ids_.reserve(slots);

  const ExpertRoom room = divide_room(sizes, capacity.expert_bytes.value_or(0));
  transit_bytes_ = room.transit_bytes;
  memory.reserve(transit_, room.transit_bytes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    layers_[i].residency = {sizes[i].experts, room.places[i]};
    memory.reserve(layers_[i].places, room.places[i] * sizes[i].bytes);
  }
}

ExpertHost::~ExpertHost() {
  stopping_ = true;
  expect(1);
  if (thread_.joinable()) thread_.join();
}

template <typename T>
void ExpertHost::pin(T*& owner, int64_t count) {
  owner = static_cast<T*>(pinned_.emplace_back(make_pinned(count * sizeof(T))).get());
  std::uninitialized_value_construct_n(owner, count);
}

// A graph cannot hold a stream of experts.
int ExpertHost::most_asked(const Experts& op) const {
  constexpr int kSlotsEach = 8;
  const auto experts = static_cast<int>(plan_[op.weights.gate].shape.groups);
  return std::clamp(kSlotsEach * experts / plan_[op.routing.ids].width, kMostGraphed, 256);
}

std::optional<Rows> ExpertHost::guesses(const Layer& layer, int tokens) const {
  if (layer.next_route == nullptr || tokens > kMostGuessed) return std::nullopt;
  return Rows{reinterpret_cast<float*>(guesses_), tokens, plan_[layer.next_route->out.ids].width};
}

void ExpertHost::load(const Reporter& reporter) {
  read_experts(reporter);
  fill_places();
  thread_ = std::thread([this] { serve(); });
}

void ExpertHost::read_experts(const Reporter& reporter) {
  constexpr int kMatrices = cpu::LooseExperts::kMatrices;
  std::vector<cpu::Memory> scratch(pool_.size());
  for (size_t done = 0; Layer& layer : layers_) {
    const auto [experts, bytes] = layer.experts.size();
    layer.memory = cpu::Memory(experts * bytes);
    for (int i = 0; i < experts; ++i) layer.experts.home(i) = layer.memory.data() + i * bytes;
    for (cpu::Memory& each : scratch) each.reserve(layer.experts.scratch_bytes());
    pool_.for_each(experts * kMatrices, [&](int64_t task, int thread) {
      layer.experts.load(task / kMatrices, task % kMatrices, cpu::LooseExperts::Reading::Cached,
                         scratch[thread]);
    });
    const char* action = "pin the experts in the host's memory";
    check(cudaHostRegister(layer.memory.data(), experts * bytes, cudaHostRegisterMapped), action);
    layer.pinning.reset(layer.memory.data());
    void* mapped = nullptr;
    check(cudaHostGetDevicePointer(&mapped, layer.memory.data(), 0), action);
    layer.mapped = static_cast<const std::byte*>(mapped);
    reporter.progress("loading experts", ++done, layers_.size());
  }
}

void ExpertHost::fill_places() {
  for (Layer& layer : layers_) {
    const auto [experts, bytes] = layer.experts.size();
    int kept = 0;
    while (kept < experts && layer.residency.admit(kept)) ++kept;
    if (kept == 0) continue;
    check(cudaMemcpy(layer.places, layer.memory.data(), kept * bytes, cudaMemcpyHostToDevice),
          "take the experts");
  }
}

void ExpertHost::expect(int questions) {
  expected_ += questions;
  expected_.notify_one();
}

void ExpertHost::count(const ExpertTraffic& more) {
  const std::scoped_lock lock(mutex_);
  traffic_.add(more);
}

ExpertTraffic ExpertHost::traffic() const {
  const std::scoped_lock lock(mutex_);
  return traffic_;
}

void ExpertHost::serve() {
  Mailbox::Signals& signals = *mailbox_.signals;
  std::optional<int64_t> last_fetched;  // bytes, if the question before had misses
  for (uint32_t question = 1;; ++question) {
    expected_.wait(question - 1);
    for (unsigned tries = 1; std::atomic_ref(signals.asked) != question; ++tries) {
      if (stopping_) return;
      if (tries % (1 << 18) == 0) std::this_thread::yield();
    }
    if (last_fetched) divider_.learn_link(*last_fetched, 1e-9 * signals.nanoseconds);
    const int index = signals.layer;
    Layer& layer = layers_[index];
    const cpu::Rows<int32_t> ids = {mailbox_.ids, signals.tokens,
                                    plan_[layer.op.routing.ids].width};
    find_misses(layer, ids.all());
    const int fetched = order(layer);
    const std::span own = std::span(misses_).subspan(fetched);
    const int64_t bytes = layer.experts.size().bytes;
    count({.uses = std::ssize(used_),
           .hits = std::ssize(used_) - std::ssize(misses_),
           .on_host = std::ssize(own),
           .bytes_moved = fetched * bytes});
    std::atomic_ref(signals.ordered) = uint64_t{1} * fetched << 32 | question;

    // Unless the step waits for results, the mailbox is no longer ours.
    const Stopwatch watch;
    if (!own.empty()) multiply(layer, ids);
    std::atomic_ref(signals.answered) = question;
    if (!misses_.empty()) divider_.learn_cpu(own, bytes, watch.seconds());
    last_fetched = misses_.empty() ? std::nullopt : std::optional(fetched * bytes);
    if (const auto rows = guesses(layer, ids.count)) prepare(layers_[index + 1], *rows, question);
  }
}

void ExpertHost::find_misses(Layer& layer, std::span<const int32_t> ids) {
  used_.clear();
  for (const int32_t id : ids) {
    if (id >= 0 && id < layer.experts.size().experts && slots_of_[id]++ == 0) used_.push_back(id);
  }
  layer.residency.note(used_);
  misses_.clear();
  for (const int expert : used_) {
    const int slots = std::exchange(slots_of_[expert], 0);
    if (!layer.residency.place_of(expert)) misses_.push_back({expert, slots});
  }
  // The link should take what is hardest for the CPU, and then what is most worth keeping.
  std::ranges::sort(misses_, std::greater(), [&](const MissDivider::Miss& miss) {
    return std::pair(miss.slots, layer.residency.worth(miss.expert));
  });
}

int ExpertHost::order(Layer& layer) {
  const auto [experts, bytes] = layer.experts.size();
  std::fill_n(mailbox_.homes, experts, nullptr);
  for (const int expert : used_) mailbox_.homes[expert] = layer.on_device(expert);
  int wanted = divider_.for_link(misses_, bytes);
  // Or a fast CPU would keep the cache from ever changing.
  if (wanted == 0 && !misses_.empty()) {
    wanted = divider_.repays(layer.residency.gain(misses_[0].expert), bytes) ? 1 : 0;
  }
  std::span spare = transit();
  for (int i = 0; i < wanted; ++i) {
    const int expert = misses_[i].expert;
    const std::optional<int> place = layer.residency.admit(expert);
    if (!place && spare.size() < bytes) return i;
    std::byte* home = place ? layer.places + *place * bytes : spare.data();
    if (!place) spare = spare.subspan(bytes);
    mailbox_.homes[expert] = home;
    mailbox_.fetches[i] = {layer.mapped + expert * bytes, home};
  }
  return wanted;
}

void ExpertHost::multiply(Layer& layer, cpu::Rows<int32_t> ids) {
  own_ids_.clear();
  for (const int32_t id : ids.all()) {
    const bool own = id >= 0 && id < layer.experts.size().experts && mailbox_.homes[id] == nullptr;
    own_ids_.push_back(own ? id : -1);
  }
  products_.each_slot({mailbox_.in, ids.count, plan_[layer.op.in].width},
                      {own_ids_.data(), ids.count, ids.width}, layer.experts.matrices(),
                      {mailbox_.results, std::ssize(own_ids_), plan_[layer.op.out].width});
}

// A guess is only a hint, so one that is stale or half written does no harm.
void ExpertHost::prepare(const Layer& next, Rows guesses, uint32_t question) {
  const std::function<bool()> is_over = [this, question] {
    return std::atomic_ref(mailbox_.signals->asked) != question || stopping_;
  };
  const auto guess = [&](int token, int slot) {
    return std::atomic_ref(guesses_[token * guesses.pitch() + slot]);
  };
  const Stopwatch watch;
  while (guess(guesses.count - 1, guesses.width - 1) < 0 && !is_over() && watch.seconds() < 1e-3) {
  }
  used_.clear();
  for (int slot = 0; slot < guesses.count * guesses.width; ++slot) {
    const int id = guess(slot / guesses.width, slot % guesses.width).exchange(-1);
    if (id >= 0 && id < next.experts.size().experts && !next.residency.place_of(id)) {
      used_.push_back(id);
    }
  }
  // The link will take the worthiest.
  std::ranges::sort(used_, {}, [&](int expert) { return next.residency.worth(expert); });
  products_.warm(*next.experts.matrices().down.matrix, used_, is_over);
}

}  // namespace quern::cuda
