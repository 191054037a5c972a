#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "backends/cpu/loose_experts.h"
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/miss_divider.h"
#include "plan/backend.h"

namespace quern::cuda {

/// The host's side of the expert cache. It holds every expert, and knows which the device has too.
/// A thread of its own answers a running step's questions: it orders some missing experts across
/// the link, and multiplies the others on the CPU.
class ExpertHost {
 public:
  struct Layer {
    Layer(const Plan& plan, const Experts& op) : experts(plan, op), op(op) {}

    const std::byte* on_device(int expert) const;

    cpu::LooseExperts experts;
    const Experts& op;
    /// The next layer's. On this layer's input it names most of the experts that will be needed.
    const Route* next_route = nullptr;
    Residency residency{0, 0};
    std::byte* places = nullptr;  ///< on the device
    cpu::Memory memory;
    Pinning pinning;
    const std::byte* mapped = nullptr;  ///< `memory`, as the device addresses it
  };

  /// With more tokens, the GPU's part of a layer is too short beside the CPU's to matter.
  static constexpr int kMostGuessed = 2;

  /// Whether this processor has the arithmetic that the GPU's kernels repeat.
  static bool is_possible();

  /// `plan` must outlive it.
  ExpertHost(const Plan& plan, const Capacity& capacity, int threads, Memory& memory);
  ExpertHost(const ExpertHost&) = delete;
  ExpertHost& operator=(const ExpertHost&) = delete;
  ~ExpertHost();

  /// Once the memory is committed. Reads all experts, and fills the device's places.
  void load(const Reporter& reporter);

  /// Beyond so many tokens nearly all experts are needed, and asking which would gain nothing.
  int most_asked(const Experts& op) const;
  const Mailbox& mailbox() const { return mailbox_; }
  /// Where a step should put its guess of the next layer's experts, after its question. None if no
  /// guess is wanted.
  std::optional<Rows> guesses(const Layer& layer, int tokens) const;
  /// Keeps the thread awake for so many more questions.
  void expect(int questions);

  /// Their residency may be read only while no question is open.
  std::deque<Layer>& layers() { return layers_; }
  std::span<std::byte> transit() const { return {transit_, transit_bytes_}; }

  void count(const ExpertTraffic& more);
  ExpertTraffic traffic() const;

 private:
  template <typename T>
  void pin(T*& owner, int64_t count);
  void read_experts(const Reporter& reporter);
  void fill_places();

  void serve();
  void find_misses(Layer& layer, std::span<const int32_t> ids);
  /// Returns how many it fetches, which are the first of `misses_`.
  int order(Layer& layer);
  void multiply(Layer& layer, cpu::Rows<int32_t> ids);
  /// Uses the time until the next question to read ahead what it will likely need.
  void prepare(const Layer& next, Rows guesses, uint32_t question);

  const Plan& plan_;
  ThreadPool pool_;
  cpu::Products products_;
  std::deque<Layer> layers_;
  std::byte* transit_ = nullptr;
  size_t transit_bytes_ = 0;
  std::vector<Pinned> pinned_;
  Mailbox mailbox_{};
  int32_t* guesses_ = nullptr;

  // The thread's own.
  MissDivider divider_;
  std::vector<int> slots_of_ = std::vector<int>(kMaxExperts);  ///< by expert
  std::vector<int> used_;
  std::vector<MissDivider::Miss> misses_;
  std::vector<int32_t> own_ids_;

  mutable std::mutex mutex_;
  ExpertTraffic traffic_;
  std::atomic<uint32_t> expected_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace quern::cuda
