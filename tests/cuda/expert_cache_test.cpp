#include <gmock/gmock.h>

#include "backends/cuda/miss_divider.h"
#include "cuda/on_gpu.h"
#include "support/cached_experts.h"

namespace quern::cuda {
namespace {

using ExpertCaches = OnGpu<FormatInfo>;

TEST_P(ExpertCaches, GiveTheCpusBits) {
  expect_the_cpus_bits(*make_backend(path(), 3), given().format);
}

INSTANTIATE_TEST_SUITE_P(, ExpertCaches,
                         testing::Combine(testing::Values("mma"), testing::ValuesIn(kFormats)),
                         [](const auto& test) { return std::string(std::get<1>(test.param).name); });

constexpr int64_t kExpertBytes = 3'000'000;

/// What crosses a link of 50 GB/s, once the divider has seen the CPU at work for a while.
int crossing_of(const std::vector<MissDivider::Miss>& misses, double cpu_rate, MissDivider& divider) {
  for (int layer = 0; layer < 5000; ++layer) {
    const std::span own = std::span(misses).subspan(divider.for_link(misses, kExpertBytes));
    divider.learn(own, kExpertBytes, own.size() * kExpertBytes / cpu_rate);
  }
  return divider.for_link(misses, kExpertBytes);
}

TEST(MissDivider, FollowsTheRateOfTheCpu) {
  const std::vector<MissDivider::Miss> misses(9, {0, 1});
  MissDivider divider(50e9);
  EXPECT_EQ(crossing_of(misses, 100e9, divider), 3);
  EXPECT_EQ(crossing_of(misses, 25e9, divider), 6);
  EXPECT_GE(crossing_of(misses, 1e9, divider), 8);
  // It is tried again, though it was left with nothing.
  EXPECT_EQ(crossing_of(misses, 1000e9, divider), 0);
  EXPECT_FALSE(divider.repays(0.1F));
}

TEST(MissDivider, SendsAnExpertWithManyTokensAcross) {
  const MissDivider divider(50e9);
  EXPECT_EQ(divider.for_link({{{0, 1}}}, kExpertBytes), 0);
  EXPECT_EQ(divider.for_link({{{0, 40}, {1, 1}}}, kExpertBytes), 1);
}

}  // namespace
}  // namespace quern::cuda
