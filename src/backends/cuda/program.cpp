#include "backends/cuda/program.h"

#include <algorithm>

#include "backends/cuda/launcher.h"
#include "base/error.h"

namespace quern::cuda {
namespace {

class CudaProgram final : public Program {
 public:
  CudaProgram(Plan plan, const Capacity& capacity, const Gpu& gpu, Loaders& loaders,
              const Reporter& reporter)
      : plan_(std::move(plan)),
        capacity_(capacity),
        stream_(make_stream()),
        queue_{gpu, stream_.get()},
        weights_(plan_, capacity.expert_bytes.has_value(), memory_),
        pools_(plan_, capacity, memory_),
        cache_(capacity.expert_bytes
                   ? std::make_unique<ExpertCache>(plan_, capacity, weights_, loaders.pool.size(),
                                                   queue_, memory_)
                   : nullptr),
        launcher_(plan_, capacity, weights_, pools_, cache_.get(), queue_, memory_),
        table_(plan_, capacity, memory_) {
    // With an expert cache the cores have better to do than to spin on these.
    for (Event& event : ended_) event = make_event(cache_ ? cudaEventBlockingSync : 0);
    queue_.launches.reserve(Queue::kMostStamps);
    memory_.reserve(queue_.stamps, Queue::kMostStamps);
    memory_.commit();
    weights_.load(loaders, reporter);
    if (cache_) cache_->load(reporter);
    launcher_.load();
    check(cudaDeviceSynchronize(), "take the weights");
    record_graphs();
  }

  // Kernels in flight still use the memory. A failure here has no one to be told to.
  ~CudaProgram() override { cudaStreamSynchronize(stream_.get()); }

  void submit(const Step& step) override {
    check_step(plan_, capacity_, step);
    require(submitted_ - waited_ < kStepsInFlight, "too many steps are in flight");
    enter_gpu();
    const int flight = static_cast<int>(submitted_ % kStepsInFlight);
    table_.send(step, flight, stream_.get());
    for (const auto& [value, bytes] : step.inputs) transfer(value, bytes);
    if (const Recording* recording = recording_for(table_.passes())) {
      if (cache_) cache_->prepare(table_.passes()[0]);
      check(cudaGraphLaunch(recording->graph.get(), stream_.get()), "start a step");
      last_launches_ = &recording->launches;
    } else {
      queue_.launches.clear();
      for (const Pass& pass : table_.passes()) {
        if (pass.tokens == 0) continue;
        if (cache_) cache_->prepare(pass);
        launcher_.run(pass, table_.view(pass));
      }
      end_step(queue_);
      last_launches_ = &queue_.launches;
    }
    for (const auto& [value, bytes] : step.outputs) transfer(value, bytes);
    check(cudaEventRecord(ended_[flight].get(), stream_.get()), "run a step");
    ++submitted_;
  }

  std::span<const Token> wait() override {
    require(waited_ < submitted_, "no step is in flight");
    const int flight = static_cast<int>(waited_++ % kStepsInFlight);
    check(cudaEventSynchronize(ended_[flight].get()), "run a step");
    return table_.sampled(flight);
  }

  void copy(Pool pool, int from, int to) override {
    check_copy(capacity_, pool, from, to);
    enter_gpu();
    if (from != to) pools_.copy(pool, from, to, stream_.get());
  }

  std::vector<Timing> timings() const override {
    const std::vector<Queue::Launch>& launches = *last_launches_;
    std::vector<uint64_t> stamps(launches.size());
    check(cudaStreamSynchronize(stream_.get()), "run a step");
    check(cudaMemcpy(stamps.data(), queue_.stamps, std::span(stamps).size_bytes(),
                     cudaMemcpyDeviceToHost),
          "report its timings");
    std::vector<Timing> timings;
    for (size_t i = 0; i + 1 < launches.size(); ++i) {
      const auto nanoseconds = static_cast<int64_t>(stamps[i + 1] - stamps[i]);
      timings.push_back({launches[i].operation, launches[i].kernel, 1e-9 * nanoseconds});
    }
    return timings;
  }

  ExpertTraffic traffic() const override { return cache_ ? cache_->traffic() : ExpertTraffic(); }

 private:
  struct Recording {
    Graph graph;
    std::vector<Queue::Launch> launches;
  };

  void record_graphs() {
    const int most = std::min({kMostGraphed, capacity_.tokens, capacity_.spans, capacity_.outputs});
    for (int tokens = 1; tokens <= most; ++tokens) {
      for (const int pages : {1, kPagesPerSplit + 1}) {
        const Pass pass = {
            .tokens = tokens, .outputs = tokens, .spans = tokens, .most_pages = pages};
        queue_.launches.clear();
        Graph graph = capture(stream_.get(), [&] {
          launcher_.run(pass, table_.view(pass));
          end_step(queue_);
        });
        recordings_.push_back({std::move(graph), queue_.launches});
      }
    }
    queue_.launches.clear();
  }

  const Recording* recording_for(const std::array<Pass, 2>& passes) const {
    const auto& [generated, prompt] = passes;
    if (prompt.tokens > 0 || generated.longest_span > 1 || generated.outputs < generated.tokens) {
      return nullptr;
    }
    const size_t index = 2 * (generated.tokens - 1) + generated.deep();
    return index < recordings_.size() ? &recordings_[index] : nullptr;
  }

  /// To the device if the bytes are constant, else from it.
  template <typename Byte>
  void transfer(ValueId value, std::span<Byte> bytes) const {
    const Rows rows = launcher_.buffer(value);
    const size_t width = rows.width * sizeof(float);
    const size_t pitch = rows.pitch() * sizeof(float);
    for (const auto& [host, device, count] : table_.runs(plan_[value].rows)) {
      if constexpr (std::is_const_v<Byte>) {
        check(cudaMemcpy2DAsync(rows[device], pitch, &bytes[host * width], width, width, count,
                                cudaMemcpyHostToDevice, stream_.get()),
              "take a step");
      } else {
        check(cudaMemcpy2DAsync(&bytes[host * width], width, rows[device], pitch, width, count,
                                cudaMemcpyDeviceToHost, stream_.get()),
              "run a step");
      }
    }
  }

  const Plan plan_;
  const Capacity capacity_;
  Memory memory_;
  Stream stream_;
  Queue queue_;
  Weights weights_;
  Pools pools_;
  std::unique_ptr<ExpertCache> cache_;
  Launcher launcher_;
  StepTable table_;
  std::vector<Recording> recordings_;  ///< by tokens, and then by whether they are deep
  std::array<Event, kStepsInFlight> ended_;
  const std::vector<Queue::Launch>* last_launches_ = &queue_.launches;
  int64_t submitted_ = 0;
  int64_t waited_ = 0;
};

}  // namespace

std::unique_ptr<Program> compile_program(const Plan& plan, const Capacity& capacity, const Gpu& gpu,
                                         Loaders& loaders, const Reporter& reporter) {
  check_capacity(plan, capacity);
  enter_gpu();
  return std::make_unique<CudaProgram>(plan, capacity, gpu, loaders, reporter);
}

}  // namespace quern::cuda
