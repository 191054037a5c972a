#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cuda/kernels.h"
#include "backends/cuda/products.h"
#include "plan/backend.h"

namespace quern::cuda {

/// Steps of up to so many generated tokens are graphs. Larger ones are long enough to hide their
/// launches.
constexpr int kMostGraphed = 64;

/// One pass through the plan. On the device, a step's generated tokens come first and have one
/// pass, and its prompt tokens follow and have another.
struct Pass {
  Phase phase = Phase::Generation;
  int first_token = 0;
  int tokens = 0;
  int first_output = 0;
  int outputs = 0;
  int first_span = 0;
  int spans = 0;
  int longest_span = 1;
  int most_pages = 0;  ///< of any token

  bool deep() const { return most_pages > kPagesPerSplit; }
};

/// Rows of a step that stay together on the device.
struct RowRun {
  int host;
  int device;
  int count;
};

/// Turns steps into the entries that kernels read. They lie at fixed addresses, so that a graph
/// serves every step of its size.
class StepTable {
 public:
  StepTable(const Plan& plan, const Capacity& capacity, Memory& memory);

  /// Queues the copy of a step to the device. `flight` takes turns below `kStepsInFlight`.
  void send(const Step& step, int flight, cudaStream_t stream);

  // Of the step last sent:
  const std::array<Pass, 2>& passes() const { return passes_; }
  std::span<const RowRun> runs(Value::Rows rows) const {
    return rows == Value::Rows::Tokens ? token_runs_ : output_runs_;
  }

  StepView view(const Pass& pass) const;
  /// Once the flight's step has ended.
  std::span<const Token> sampled(int flight) const;

 private:
  class Writer;

  /// In bytes. The tokens come first, and the lists last, so that only those in use are copied.
  struct Offsets {
    int64_t spans;
    int64_t outputs;
    int64_t lists;
    int64_t end;
  };

  int outputs_;
  bool keeps_all_;  ///< some cache has no window
  int window_;
  Offsets offsets_;
  std::array<Pinned, kStepsInFlight> on_host_;
  std::byte* on_device_ = nullptr;
  Token* sampled_ = nullptr;  ///< [flight][output row]
  Pinned sampled_on_host_;
  std::array<int, kStepsInFlight> sampled_counts_{};
  std::array<Pass, 2> passes_;
  std::vector<RowRun> token_runs_;
  std::vector<RowRun> output_runs_;
};

}  // namespace quern::cuda
