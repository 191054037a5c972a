#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace quern {

struct Machine {
  std::string processor;
  /// Physical cores that this process may run on, and no more than its CPU quota pays for.
  int usable_cores = 1;
  /// Bytes installed, or the control group's limit if that is less.
  uint64_t memory = 0;
};

const Machine& machine();

/// Binds one of several processes to neighbouring cores of its own, where the system can, and
/// returns how many threads it should run. It must come before `machine`.
int keep_share_of_cores(int process, int processes);

/// The tightest CPU quota, in cores, of this process's control group and its ancestors (version 1
/// or 2). `root` is where /proc and /sys are found.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");
/// The same for memory, in bytes.
std::optional<double> memory_limit(const std::filesystem::path& root = "/");

/// The bytes that could be taken now without swapping, and within every control group's limit.
uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace quern
