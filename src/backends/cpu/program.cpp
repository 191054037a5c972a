#include "backends/cpu/program.h"

#include <array>
#include <cstring>

#include "backends/cpu/attention.h"
#include "backends/cpu/paged_cache.h"
#include "backends/cpu/products.h"
#include "backends/cpu/recurrence.h"
#include "backends/cpu/routing.h"
#include "backends/cpu/sampler.h"
#include "backends/cpu/stored_experts.h"
#include "backends/cpu/weights.h"
#include "base/error.h"
#include "base/stopwatch.h"

namespace quern::cpu {
namespace {

class CpuProgram final : public Program {
 public:
  CpuProgram(Plan plan, const Capacity& capacity, const Kernels& kernels, ThreadPool& pool,
             const Reporter& reporter)
      : plan_(std::move(plan)),
        capacity_(capacity),
        kernels_(kernels),
        pool_(pool),
        weights_(plan_, !capacity.expert_bytes, pool, reporter),
        products_(kernels, pool),
        cache_(plan_, capacity, weights_, kernels, pool),
        attention_(plan_, capacity, weights_, cache_, kernels, pool),
        recurrence_(plan_, capacity, weights_, kernels, pool),
        assignment_(assign_buffers(plan_)) {
    if (capacity.expert_bytes) stored_.emplace(plan_, capacity, products_, pool);
    for (const Value& buffer : assignment_.buffers) {
      buffers_.emplace_back(sizeof(float) * capacity_.rows(buffer) * buffer.width);
    }
    for (std::vector<Token>& tokens : sampled_) tokens.reserve(capacity.outputs);
    for (const Operation& operation : plan_.operations) {
      std::visit([this](const auto& op) { this->reserve(op); }, operation);
    }
  }

  void submit(const Step& step) override {
    check_step(plan_, capacity_, step);
    require(submitted_ - waited_ < kStepsInFlight, "too many steps are in flight");
    step_ = &step;
    for (const auto& [value, bytes] : step.inputs) {
      std::ranges::copy(bytes, rows<std::byte>(value).data);
    }
    sampled_by(submitted_).clear();
    cache_.begin(step);
    recurrence_.begin(step);
    for (int index = 0; index < timings_.size(); ++index) {
      const Stopwatch watch;
      std::visit([this](const auto& op) { run(op); }, plan_.operations[index]);
      timings_[index] = {.operation = index, .seconds = watch.seconds()};
    }
    for (const auto& [value, bytes] : step.outputs) {
      std::copy_n(rows<std::byte>(value).data, bytes.size(), bytes.data());
    }
    ++submitted_;
  }

  std::span<const Token> wait() override {
    require(waited_ < submitted_, "no step is in flight");
    return sampled_by(waited_++);
  }

  void copy(Pool pool, int from, int to) override {
    check_copy(capacity_, pool, from, to);
    if (from == to) return;
    if (pool == Pool::Slots) {
      recurrence_.copy_slot(from, to);
    } else {
      cache_.copy_page(pool, from, to);
    }
  }

  std::vector<Timing> timings() const override { return timings_; }
  ExpertTraffic traffic() const override { return stored_ ? stored_->traffic() : ExpertTraffic(); }

 private:
  template <typename T = float>
  Rows<T> rows(ValueId id) const {
    const bool tokens = plan_[id].rows == Value::Rows::Tokens;
    return {buffers_[assignment_.buffer_of[static_cast<size_t>(id)]].data<T>(),
            tokens ? std::ssize(step_->tokens) : std::ssize(step_->output_rows), plan_[id].width};
  }

  /// Empty for none.
  Rows<> rows(std::optional<ValueId> id) const { return id ? rows(*id) : Rows<>(); }

  std::vector<Token>& sampled_by(int64_t step) { return sampled_[step % kStepsInFlight]; }
  std::span<const Token> last_sampled() { return sampled_by(submitted_ + kStepsInFlight - 1); }

  Affine affine(WeightId weight, const Adjustment& adjustment) const {
    return {&weights_.matrix(weight), weights_.vector(adjustment.bias),
            weights_.vector(adjustment.scale)};
  }

  GatedMatrices matrices(const GatedWeights& ids) const {
    return {affine(ids.gate, ids.gate_adjustment), affine(ids.up, ids.up_adjustment),
            affine(ids.down, ids.down_adjustment), ids.activation};
  }

  Destination destination(ValueId out, const Residual& residual,
                          std::span<const float> shares = {}) const {
    return {rows(out), rows(residual.value), residual.scale, shares};
  }

  void fail_span_of(int64_t token, const std::string& cause) const {
    require(!step_->failures.empty(), "{}", cause);
    size_t span = 0;
    for (; token >= step_->spans[span].tokens; ++span) token -= step_->spans[span].tokens;
    if (step_->failures[span].empty()) step_->failures[span] = cause;
  }

  void reserve(const auto&) {}
  void reserve(const Linear& op) {
    targets_.reserve(op.projections.size());
    for (const Linear::Projection& projection : op.projections) {
      products_.reserve(weights_.matrix(projection.weight), capacity_.rows(plan_[op.in]));
    }
  }
  void reserve(const Ffn& op) {
    products_.reserve(matrices(op.weights), capacity_.rows(plan_[op.in]), 1);
    shares_.reserve(capacity_.rows(plan_[op.in]));
  }
  void reserve(const HeadLinear& op) {
    products_.reserve_heads(weights_.matrix(op.weight), capacity_.rows(plan_[op.in]), op.passed);
  }
  void reserve(const Experts& op) {
    if (stored_) return;
    products_.reserve(matrices(op.weights), capacity_.rows(plan_[op.in]),
                      plan_[op.routing.ids].width);
  }
  void reserve(const Route& op) {
    const Matrix& router = weights_.router(op.router);
    products_.reserve(router, capacity_.rows(plan_[op.in]));
    router_logits_.reserve(sizeof(float) * capacity_.rows(plan_[op.in]) * router.shape().rows);
  }
  void reserve(const Sample& op) {
    while (samplers_.size() < pool_.size()) samplers_.emplace_back(plan_[op.logits].width);
  }

  void run(const Embed& op) {
    const Matrix& table = weights_.matrix(op.table);
    const Rows<> out = rows(op.out);
    const std::span<const Token> sampled = last_sampled();
    for_each_row(pool_, out.count, out.width, [&](int64_t row) {
      const Token token = resolve(step_->tokens[row], sampled);
      if (token < 0 || token >= table.shape().rows) {
        std::ranges::fill(out[row], 0.0F);
        return;
      }
      table.read_row(token, out[row]);
      for (float& value : out[row]) value *= op.scale;
    });
  }

  void run(const Norm& op) {
    const Rows<> in = rows(op.in);
    const Rows<> out = rows(op.out);
    const Rows<> residual = rows(op.residual.value);
    for_each_row(pool_, in.count, in.width, [&](int64_t row) {
      kernels_.rows.norm(in[row], weights_.vector(op.weight), op.epsilon, out[row].data());
      if (op.residual.scale != 1) {
        kernels_.rows.pointwise({.scale = op.residual.scale}, out[row], {}, out[row].data());
      }
      if (op.residual.value) kernels_.rows.accumulate(residual[row], 1, out[row].data());
    });
  }

  void run(const Linear& op) {
    targets_.clear();
    for (const auto& [weight, bias, residual, out] : op.projections) {
      targets_.push_back({affine(weight, {.bias = bias}), destination(out, residual)});
    }
    products_.linear(rows(op.in), targets_);
  }

  void run(const HeadLinear& op) {
    products_.head_linear(rows(op.in), weights_.matrix(op.weight), rows(op.out));
  }

  void run(const Ffn& op) {
    const Rows<> in = rows(op.in);
    shares_.resize(op.share ? in.count : 0);
    for_each_row(pool_, shares_.size(), in.width, [&](int64_t row) {
      shares_[row] = kernels_.rows.dot(in[row], weights_.vector(op.share).data());
    });
    kernels_.rows.pointwise({.function = Pointwise::Function::Sigmoid}, shares_, {},
                            shares_.data());
    products_.ffn(in, matrices(op.weights), destination(op.out, op.residual, shares_));
  }

  void run(const Route& op) {
    const Matrix& router = weights_.router(op.router);
    const Rows<> in = rows(op.in);
    const Rows<> logits = {router_logits_.data<float>(), in.count, router.shape().rows};
    const Target target = {{&router, weights_.vector(op.bias)}, {logits}};
    products_.linear(in, {&target, 1});
    for_each_row(pool_, logits.count, logits.width, [&](int64_t row) {
      choose_experts(kernels_.rows, op, weights_.vector(op.selection_bias),
                     {logits[row], rows<int32_t>(op.out.ids)[row], rows(op.out.weights)[row]});
    });
  }

  void run(const Experts& op) {
    const Choices choices = {rows<int32_t>(op.routing.ids), rows(op.routing.weights)};
    const Destination to = destination(op.out, op.residual);
    if (!stored_) return products_.experts(rows(op.in), choices, matrices(op.weights), to);
    for (const auto& [row, cause] : stored_->run(op, rows(op.in), choices, to)) {
      fail_span_of(plan_[op.in].rows == Value::Rows::Tokens ? row : step_->output_rows[row], cause);
    }
  }

  void run(const RopeStore& op) {
    cache_.rope_store(op, {rows(op.queries), rows(op.keys), rows(op.values)}, rows(op.out));
  }

  void run(const Attention& op) {
    attention_.run(op, step_->spans, rows(op.queries), rows(op.out));
  }

  void run(const Conv& op) { recurrence_.conv(op, rows(op.in), rows(op.out)); }

  void run(const DeltaScan& op) {
    recurrence_.delta_scan(op, {rows(op.in), rows(op.decay), rows(op.strength)}, rows(op.out));
  }

  void run(const Pointwise& op) {
    const Rows<> left = rows(op.left);
    const Rows<> right = rows(op.right);
    for_each_row(pool_, left.count, left.width, [&](int64_t row) {
      kernels_.rows.pointwise(op, left[row], right[row], rows(op.out)[row].data());
    });
  }

  void run(const SelectRows& op) {
    const Rows<> out = rows(op.out);
    for_each_row(pool_, out.count, out.width, [&](int64_t row) {
      std::ranges::copy(rows(op.in)[step_->output_rows[row]], out[row].data());
    });
  }

  void run(const Sample& op) {
    std::vector<Token>& tokens = sampled_by(submitted_);
    tokens.resize(step_->sampling.size());
    pool_.for_each(tokens.size(), [&](int64_t row, int thread) {
      tokens[row] =
          samplers_[thread].sample(rows(op.logits)[row], step_->sampling[row], last_sampled());
    });
  }

  const Plan plan_;
  const Capacity capacity_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  const Weights weights_;
  Products products_;
  std::optional<StoredExperts> stored_;
  PagedCache cache_;
  CacheReader attention_;
  Recurrence recurrence_;
  const BufferAssignment assignment_;
  std::vector<Memory> buffers_;
  std::vector<Target> targets_;
  std::vector<float> shares_;
  Memory router_logits_;
  std::vector<Sampler> samplers_;  ///< by thread

  std::vector<Timing> timings_ = std::vector<Timing>(plan_.operations.size());
  const Step* step_ = nullptr;
  int64_t submitted_ = 0;
  int64_t waited_ = 0;
  std::array<std::vector<Token>, kStepsInFlight> sampled_;
};

}  // namespace

std::unique_ptr<Program> compile_program(const Plan& plan, const Capacity& capacity,
                                         const Kernels& kernels, ThreadPool& pool,
                                         const Reporter& reporter) {
  check_capacity(plan, capacity);
  return std::make_unique<CpuProgram>(plan, capacity, kernels, pool, reporter);
}

}  // namespace quern::cpu
