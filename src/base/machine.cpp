#include "base/machine.h"

#include <hwloc.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <memory>
#include <vector>

#include "base/error.h"

namespace quern {
namespace {

/// "max" and -1 both mean that there is no quota.
std::optional<double> quota_of(const std::filesystem::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

std::optional<double> memory_limit_of(const std::filesystem::path& group) {
  double bytes = 0;
  const bool limited = std::ifstream(group / "memory.max") >> bytes ||
                       std::ifstream(group / "memory.limit_in_bytes") >> bytes;
  return limited ? std::optional(bytes) : std::nullopt;
}

/// From a file with a name and a number at the start of each line.
std::optional<double> entry_in(const std::filesystem::path& file, std::string_view wanted) {
  std::ifstream lines(file);
  double number = 0;
  for (std::string name, unit; lines >> name >> number && std::getline(lines, unit);) {
    if (name == wanted) return number;
  }
  return std::nullopt;
}

/// The group's cached files count towards its limit too, but give way.
std::optional<double> memory_left_in(const std::filesystem::path& group) {
  const std::optional<double> limit = memory_limit_of(group);
  if (!limit) return std::nullopt;
  const auto used = [&](const char* name) {
    return entry_in(group / "memory.stat", name).value_or(0);
  };
  return std::max(*limit - used("anon") - used("total_rss"), 0.0);
}

std::optional<double> tightest_limit(const std::filesystem::path& root, auto limit_of) {
  std::optional<double> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const std::filesystem::path mount = root / "sys/fs/cgroup" / controllers;
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const auto limit = limit_of(mount / group)) {
        tightest = std::min(*limit, tightest.value_or(*limit));
      }
      if (group.empty()) break;
    }
  }
  return tightest;
}

using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

/// The processor, and the part of it that this process may use.
struct Topology {
  Topology() {
    hwloc_topology_t made = nullptr;
    require(hwloc_topology_init(&made) == 0, "cannot examine the processor");
    all.reset(made);
    require(hwloc_topology_load(made) == 0, "cannot examine the processor");
    if (hwloc_get_cpubind(made, allowed.get(), HWLOC_CPUBIND_PROCESS) != 0) {
      hwloc_bitmap_fill(allowed.get());  // macOS has no affinity
    }
  }

  std::vector<hwloc_obj_t> cores() const {
    const int depth = hwloc_get_type_or_below_depth(all.get(), HWLOC_OBJ_CORE);
    std::vector<hwloc_obj_t> found;
    for (hwloc_obj_t core = nullptr;
         (core = hwloc_get_next_obj_by_depth(all.get(), depth, core));) {
      if (hwloc_bitmap_intersects(core->cpuset, allowed.get()) != 0) found.push_back(core);
    }
    return found;
  }

  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> all{nullptr,
                                                                         hwloc_topology_destroy};
  CpuSet allowed{hwloc_bitmap_alloc(), hwloc_bitmap_free};
};

// Rounded down: threads that overrun the quota are all stopped for the rest of its period.
int within_quota(size_t cores, int processes) {
  const double quota = cpu_quota().value_or(HUGE_VAL) / processes;
  return static_cast<int>(std::max(std::min<double>(cores, quota), 1.0));
}

Machine examine() {
  const Topology topology;
  hwloc_obj_t package = hwloc_get_obj_by_type(topology.all.get(), HWLOC_OBJ_PACKAGE, 0);
  const char* name = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : nullptr;
  const double installed = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return {.processor = name ? name : "unknown processor",
          .usable_cores = within_quota(topology.cores().size(), 1),
          .memory = static_cast<uint64_t>(std::min(installed, memory_limit().value_or(installed)))};
}

}  // namespace

const Machine& machine() {
  static const Machine found = examine();
  return found;
}

int keep_share_of_cores(int process, int processes) {
  const Topology topology;
  const std::vector<hwloc_obj_t> cores = topology.cores();
  const size_t first = cores.size() * process / processes;
  const size_t end =
      std::min(std::max(cores.size() * (process + 1) / processes, first + 1), cores.size());
  const CpuSet own(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (size_t i = first; i < end; ++i) hwloc_bitmap_or(own.get(), own.get(), cores[i]->cpuset);
  hwloc_bitmap_and(own.get(), own.get(), topology.allowed.get());
  hwloc_set_cpubind(topology.all.get(), own.get(), HWLOC_CPUBIND_PROCESS);
  return within_quota(end - first, processes);
}

std::optional<double> cpu_quota(const std::filesystem::path& root) {
  return tightest_limit(root, quota_of);
}

std::optional<double> memory_limit(const std::filesystem::path& root) {
  return tightest_limit(root, memory_limit_of);
}

uint64_t available_memory(const std::filesystem::path& root) {
  const std::optional<double> kibibytes = entry_in(root / "proc/meminfo", "MemAvailable:");
  const double bytes = kibibytes ? *kibibytes * 1024 : machine().memory;
  return std::min(bytes, tightest_limit(root, memory_left_in).value_or(bytes));
}

}  // namespace quern
