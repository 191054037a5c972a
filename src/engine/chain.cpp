#include "engine/chain.h"

#include "backends/cpu/cpu.h"
#include "plan/stage.h"

namespace quern {
namespace {

/// The CPU's layers, and then a GPU's.
class Chain final : public Program {
 public:
  Chain(std::unique_ptr<Backend> cpu, std::unique_ptr<Program> front, std::unique_ptr<Program> back,
        Handover handover)
      : cpu_(std::move(cpu)),
        front_(std::move(front)),
        back_(std::move(back)),
        handover_(std::move(handover)) {}

  void submit(const Step& step) override {
    handover_.arrange(step.tokens.size());
    front_->submit({.tokens = step.tokens,
                    .spans = step.spans,
                    .inputs = step.inputs,
                    .outputs = handover_.outputs(),
                    .failures = step.failures});
    front_->wait();
    Step rest = step;
    rest.inputs = handover_.inputs();
    back_->submit(rest);
  }

  std::span<const Token> wait() override { return back_->wait(); }

  void copy(Pool pool, int from, int to) override {
    front_->copy(pool, from, to);
    back_->copy(pool, from, to);
  }

  std::vector<Timing> timings() const override {
    std::vector<Timing> all = front_->timings();
    const int before = all.back().operation + 1;
    for (Timing timing : back_->timings()) {
      timing.operation += before;
      all.push_back(timing);
    }
    return all;
  }

  ExpertTraffic traffic() const override { return front_->traffic().add(back_->traffic()); }

 private:
  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<Program> front_;
  std::unique_ptr<Program> back_;
  Handover handover_;
};

}  // namespace

std::unique_ptr<Program> compile_parts(const Plan& plan, std::span<const Part> parts, int rank,
                                       const Capacity& capacity, Backend& device, int threads,
                                       const Reporter& reporter) {
  const auto compile = [&](const Part& part, Backend& backend) {
    Capacity own = capacity;
    if (part.experts_outside > 0) own.expert_bytes = part.memory.expert_cache;
    return backend.compile(stage_of(plan, part.first.operation, part.end.operation), own, reporter);
  };
  const std::span own = std::ranges::equal_range(parts, rank, {}, &Part::rank);
  if (own.size() == 1) return compile(own[0], device);
  // The GPU goes first, since it may refuse.
  std::unique_ptr<Program> back = compile(own[1], device);
  std::unique_ptr<Backend> cpu = cpu::make_backend("", threads);
  std::unique_ptr<Program> front = compile(own[0], *cpu);
  return std::make_unique<Chain>(std::move(cpu), std::move(front), std::move(back),
                                 Handover(plan, own[1].first.operation, capacity.tokens));
}

}  // namespace quern
