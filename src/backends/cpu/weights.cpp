#include "backends/cpu/weights.h"

#include <atomic>

#include "base/overloaded.h"

namespace quern::cpu {
namespace {

/// A run of strips, long enough that two threads seldom fault on the same huge page.
struct Job {
  const Tensor* tensor;
  const Matrix* matrix;
  int64_t first;
  int64_t end;
};

void add_jobs(const Tensor& tensor, const Matrix& matrix, std::vector<Job>& jobs) {
  constexpr int64_t kJobBytes = 16 << 20;
  const int64_t strips = matrix.shape().groups * matrix.strips();
  const int64_t step = ceil_div(strips, ceil_div(matrix.bytes(), kJobBytes));
  for (int64_t first = 0; first < strips; first += step) {
    jobs.push_back({&tensor, &matrix, first, std::min(first + step, strips)});
  }
}

}  // namespace

Weights::Weights(const Plan& plan, bool with_experts, ThreadPool& pool, const Reporter& reporter)
    : entries_(plan.weights.size()) {
  for (const Operation& operation : plan.operations) {
    if (with_experts || !std::holds_alternative<Experts>(operation)) declare(plan, operation);
  }
  const auto for_each_matrix = [&](const auto& body) {
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (entries_[i].matrix) body(plan.weights[i], *entries_[i].matrix);
      if (entries_[i].router) body(plan.weights[i], *entries_[i].router);
    }
  };

  int64_t total = 0;
  for_each_matrix([&](const Tensor&, const Matrix& matrix) { total += matrix.bytes(); });
  memory_ = Memory(total);
  std::byte* next = memory_.data();
  std::vector<Job> jobs;
  for_each_matrix([&](const Tensor& tensor, Matrix& matrix) {
    matrix = Matrix(matrix.format(), matrix.shape(), next);
    next += matrix.bytes();
    add_jobs(tensor, matrix, jobs);
  });

  std::vector<std::vector<std::byte>> scratch(pool.size());
  std::atomic<int64_t> done = 0;
  pool.for_each(jobs.size(), [&](int64_t task, int thread) {
    const auto& [tensor, matrix, first, end] = jobs[task];
    for (int64_t strip = first; strip < end; ++strip) {
      matrix->pack_strip(*tensor, strip / matrix->strips(), strip % matrix->strips(),
                         scratch[thread]);
    }
    done += (end - first) * (matrix->bytes() / matrix->shape().groups / matrix->strips());
    if (thread == 0 && done < total) reporter.progress("loading", done, total);
  });
  reporter.progress("loading", total, total);
}

void Weights::declare(const Plan& plan, const Operation& operation) {
  const auto at = [&](WeightId id) -> Entry& { return entries_[static_cast<size_t>(id)]; };
  const auto matrix = [&](WeightId id) { at(id).matrix.emplace(plan[id].format, plan[id].shape); };
  const auto vector = [&](std::optional<WeightId> id) {
    if (id) at(*id).vector = plan[*id].floats();
  };
  const auto gated = [&](const GatedWeights& weights) {
    for (const WeightId id : {weights.gate, weights.up, weights.down}) matrix(id);
    for (const auto& [scale, bias] :
         {weights.gate_adjustment, weights.up_adjustment, weights.down_adjustment}) {
      vector(scale);
      vector(bias);
    }
  };
  std::visit(Overloaded{
                 [&](const Embed& op) { matrix(op.table); },
                 [&](const Norm& op) { vector(op.weight); },
                 [&](const Linear& op) {
                   for (const Linear::Projection& projection : op.projections) {
                     matrix(projection.weight);
                     vector(projection.bias);
                   }
                 },
                 [&](const HeadLinear& op) { matrix(op.weight); },
                 [&](const Ffn& op) {
                   gated(op.weights);
                   vector(op.share);
                 },
                 [&](const Experts& op) { gated(op.weights); },
                 [&](const Route& op) {
                   const Tensor& router = plan[op.router];
                   at(op.router).router.emplace(
                       is_float(router.format) ? router.format : Format::F32, router.shape);
                   vector(op.bias);
                   vector(op.selection_bias);
                 },
                 [&](const RopeStore& op) {
                   vector(op.query_norm);
                   vector(op.key_norm);
                 },
                 [&](const Attention& op) {
                   vector(op.slopes);
                   vector(op.sinks);
                 },
                 [&](const DeltaScan& op) {
                   vector(op.rate);
                   vector(op.decay_bias);
                 },
                 [](const auto&) {},
             },
             operation);
}

}  // namespace quern::cpu
