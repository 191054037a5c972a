#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/report.h"
#include "plan/plan.h"
#include "plan/step.h"

namespace quern {

/// What a program sets memory aside for.
struct Capacity {
  int tokens = 1;   ///< in one step
  int outputs = 1;  ///< output rows in one step
  int spans = 1;    ///< in one step
  int pages = 1;    ///< in `Pool::Full`
  /// F16, or Q8_0 where heads are multiples of 32 wide.
  Format key_format = Format::F16;
  Format value_format = Format::F16;  ///< a latent cache has only keys
  int window_pages = 1;
  int slots = 1;
  /// If set, the device holds only so many bytes of experts at a time. See `caches_experts`.
  std::optional<int64_t> expert_bytes;

  int rows(const Value& value) const {
    return value.rows == Value::Rows::Tokens ? tokens : outputs;
  }
  int entries(Pool pool) const {
    return pool == Pool::Full ? pages : pool == Pool::Window ? window_pages : slots;
  }
};

/// Throws if a step is inconsistent, or larger than `capacity`. Every `submit` starts with this.
void check_step(const Plan& plan, const Capacity& capacity, const Step& step);

/// Throws unless `biases` are as `Sampling` asks.
void check_biases(std::span<const Bias> biases, int vocabulary);

/// Throws if the cache's formats do not suit the plan. Every `compile` starts with this.
void check_capacity(const Plan& plan, const Capacity& capacity);

/// Throws unless both entries are in the pool. Every `copy` starts with this.
void check_copy(const Capacity& capacity, Pool pool, int from, int to);

/// The bytes of one page or slot, over all of the plan's layers. 0 if the plan has no use for it.
int64_t entry_bytes(const Plan& plan, const Capacity& capacity, Pool pool);

/// The largest window of any cache, or 0.
int widest_window(const Plan& plan);

/// Steps that may be submitted and not yet waited for.
constexpr int kStepsInFlight = 2;

/// The time that a step spent on one operation, or on one of its kernels.
struct Timing {
  int operation = 0;        ///< an index into the plan's
  std::string_view kernel;  ///< empty for the whole operation
  double seconds = 0;
};

/// What an expert cache has done. An expert counts once in each step that needs it.
struct ExpertTraffic {
  int64_t uses = 0;
  int64_t hits = 0;
  int64_t on_host = 0;      ///< misses that a GPU left to the CPU
  int64_t bytes_moved = 0;  ///< over the link, or from the file

  /// Adds `other` so many times.
  ExpertTraffic& add(const ExpertTraffic& other, int times = 1) {
    uses += times * other.uses;
    hits += times * other.hits;
    on_host += times * other.on_host;
    bytes_moved += times * other.bytes_moved;
    return *this;
  }
};

/// A plan made ready for one device, with its weights and state. One caller at a time.
class Program {
 public:
  virtual ~Program() = default;

  /// Queues a step, and allocates nothing. The memory of its outputs must stay until `wait` has
  /// returned for it; all else may go when this returns.
  virtual void submit(const Step& step) = 0;

  /// Waits for the oldest step, and returns a token for each of its `sampling` entries. They stay
  /// valid until the next `submit`.
  virtual std::span<const Token> wait() = 0;

  /// Queues a copy of a page or a slot of every layer, so that two sequences can part there.
  virtual void copy(Pool pool, int from, int to) = 0;

  /// Of the last step that was submitted. Empty if the back end keeps no time.
  virtual std::vector<Timing> timings() const { return {}; }
  /// Since the start.
  virtual ExpertTraffic traffic() const { return {}; }
};

/// What the hardware can do, as measured. Benchmarks state their share of it.
struct Rates {
  double bytes_per_second = 0;  ///< reading memory
  double macs_per_second = 0;   ///< multiply-adds, on the units that quantized products use
};

struct GpuMemory {
  uint64_t free = 0;
  uint64_t driver = 0;   ///< what the driver takes for a process, apart from that
  bool unified = false;  ///< it is part of the host's
  int users = 1;         ///< the processes of this job that share it
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// As `--device` spells it, such as "cpu:avx2".
  virtual std::string name() const = 0;
  /// The hardware, for people.
  virtual std::string description() const = 0;
  /// None for a device that works in the host's memory.
  virtual std::optional<GpuMemory> gpu_memory() const { return std::nullopt; }
  /// Whether it honours `Capacity::expert_bytes`. A GPU then has all experts in the host's memory,
  /// and a CPU leaves them in the file.
  virtual bool caches_experts() const { return false; }
  /// Whether a token leaves the same bits in the cache when it is generated as in a prompt.
  virtual bool has_one_arithmetic() const { return true; }
  /// The tokens in a step beyond which a prompt is read no faster.
  virtual int best_step_tokens(const Plan& plan) const = 0;
  /// Takes about a second. All zero where there is no limit to speak of.
  virtual Rates measure_rates() = 0;

  /// Reads and packs the weights and sets memory aside. Whatever the back end cannot do fails here,
  /// by name. The program keeps its own copy of the plan, and must not outlive the back end.
  virtual std::unique_ptr<Program> compile(const Plan& plan, const Capacity& capacity,
                                           const Reporter& reporter) = 0;
};

}  // namespace quern
