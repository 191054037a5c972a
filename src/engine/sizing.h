// From what a user asks for to what is set aside, before any weight is read.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/report.h"
#include "cluster/link.h"
#include "engine/need.h"
#include "models/model.h"
#include "state/holding.h"

namespace quern {

constexpr int kDefaultContextLimit = 65536;
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxSequences = 1024;
/// Enough to keep a large GPU busy.
constexpr int kServiceSequences = 64;

struct LoadOptions {
  std::string device = "auto";
  int threads = 0;  ///< 0 lets the device choose
  /// The tokens of one sequence. 0 is the model's own context, cut to `kDefaultContextLimit` and
  /// to what fits in memory.
  int context = 0;
  Format key_format = Format::F16;
  Format value_format = Format::F16;
  /// The most that the process takes, in bytes. With 0, what is available less some headroom.
  uint64_t memory = 0;
  uint64_t gpu_memory = 0;
  /// Splits the layers over a job's ranks, of which this is the first. It must outlive the engine,
  /// and serves only one.
  cluster::Link* link = nullptr;

  /// That run at once. Unset, one; or with a shared cache, what fits up to `kServiceSequences`.
  std::optional<int> sequences;
  /// Room for so many snapshots or idle forks beside them. Unset, the plan and the memory decide.
  std::optional<int> snapshots;
  /// The size of one cache that all sequences share; 0 chooses it. Unset, each has its own context.
  std::optional<int> cache_tokens;
  /// The longest sequence, where it is known beforehand. No more than that is set aside.
  int longest = 0;
  int step_tokens = 0;      ///< 0 lets the device choose
  bool all_logits = false;  ///< makes room for the logits of many positions in one step
};

struct Sizing {
  int context = 0;
  int snapshots = 0;
  Capacity capacity;
  MemoryNeed memory;    ///< of the whole model, as `Needs::bare` gives it
  bool shared = false;  ///< whether sequences share the cache, and may have to wait for it

  int64_t cache_tokens() const { return int64_t{capacity.pages - shared} * kPageTokens; }
};

state::Retention retention_of(const Plan& plan);

/// What it takes to hold a model at some sizes.
enum class Strain : uint8_t {
  None,
  Spilled,  ///< experts or dense layers leave the GPU; the default context is worth that
  Slow,     ///< worse, such as experts read from the file; the default context gives way first
  Impossible,
};

struct Means {
  int step_tokens = 0;  ///< the best for the devices
  uint64_t memory = 0;  ///< of all of them
  std::function<Strain(const Sizing&)> strain;
};

/// Settles the context, the pools and the size of a step. The result may still be impossible.
Sizing choose_sizes(const models::Model& model, const LoadOptions& options, const Means& means,
                    const Reporter& reporter = {});

}  // namespace quern
