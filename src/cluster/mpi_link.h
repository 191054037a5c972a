#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cluster/link.h"

namespace quern::cluster {

/// A rank that sends no sign of life for so long is taken for dead.
constexpr int kSilentSeconds = 5;

/// How a link and its process tell each other that the job is ending. Any thread may call them.
struct Alarms {
  /// Whether the process was told to end, as mpirun does to all ranks when one has died.
  std::function<bool()> told_to_end;
  /// Called once if a rank falls silent, whatever the process is busy with.
  std::function<void(const std::string& cause)> on_silence;
};

/// Joins the job that mpirun has started. A process can do that once.
std::unique_ptr<Link> join_job(const Link::Place& place, Alarms alarms);

}  // namespace quern::cluster
