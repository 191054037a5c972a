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
  uint64_t memory = 0;
};

const Machine& machine();

/// The tightest CPU quota, in cores, of this process's control group and its ancestors (version 1
/// or 2). `root` is where /proc and /sys are found.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace quern
