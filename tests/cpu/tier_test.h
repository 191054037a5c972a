#pragma once

#include <gtest/gtest.h>

#include <string>

#include "backends/cpu/tiers.h"

namespace quern::cpu {

/// Runs on every tier, and reports those that this processor lacks as skipped.
class TierTest : public testing::TestWithParam<Tier> {
 protected:
  void SetUp() override {
    if (!GetParam().available) GTEST_SKIP() << "this processor lacks " << GetParam().name;
  }
  static const Kernels& kernels() { return *GetParam().kernels; }
};

#define QUERN_ON_EVERY_TIER(suite)                              \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(tiers()), \
                           [](const auto& test) { return std::string(test.param.name); })

}  // namespace quern::cpu
