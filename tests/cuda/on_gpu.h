#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <tuple>

#include "backends/cuda/cuda.h"

namespace quern::cuda {

inline const auto kPaths = testing::Values("wgmma", "mma");

/// A test for a path and a `Case`. It is skipped where the path cannot run, but fails if
/// QUERN_TEST_GPU is set and there is no GPU at all.
template <typename Case>
class OnGpu : public testing::TestWithParam<std::tuple<std::string, Case>> {
 protected:
  void SetUp() override {
    if (std::ranges::count(available_paths(), path()) > 0) return;
    ASSERT_FALSE(available_paths().empty() && std::getenv("QUERN_TEST_GPU") != nullptr)
        << "there is no usable GPU. " << obstacle();
    GTEST_SKIP() << "no GPU here runs " << path();
  }

  const std::string& path() const { return std::get<0>(this->GetParam()); }
  const Case& given() const { return std::get<1>(this->GetParam()); }
};

}  // namespace quern::cuda
