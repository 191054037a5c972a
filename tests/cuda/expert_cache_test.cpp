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
                         [](const auto& test) {
                           return std::string(std::get<1>(test.param).name);
                         });

constexpr int64_t kExpertBytes = 3'000'000;

/// What crosses a link of 50 GB/s, once the divider has seen both sides at work for a while.
int crossing_of(int count, double cpu_start, double cpu_rate, MissDivider& divider) {
  const std::vector<MissDivider::Miss> all(count + 2, {0, 1});
  for (int layer = 0; layer < 20000; ++layer) {
    const std::span misses = std::span(all).subspan(layer % 5);
    const int crossing = divider.for_link(misses, kExpertBytes);
    const std::span own = misses.subspan(crossing);
    divider.learn_link(crossing * kExpertBytes, crossing * kExpertBytes / 50e9);
    divider.learn_cpu(own, kExpertBytes, cpu_start + own.size() * kExpertBytes / cpu_rate);
  }
  return divider.for_link(std::span(all).first(count), kExpertBytes);
}

TEST(MissDivider, FollowsWhatBothSidesTake) {
  MissDivider divider;
  EXPECT_EQ(crossing_of(9, 0, 100e9, divider), 2);
  EXPECT_EQ(crossing_of(9, 0, 25e9, divider), 6);
  EXPECT_EQ(crossing_of(9, 120e-6, 100e9, divider), 4);
  EXPECT_EQ(crossing_of(9, 0, 1e9, divider), 9);
  // The CPU is tried again, though it was left with nothing.
  EXPECT_EQ(crossing_of(9, 0, 1000e9, divider), 0);
  // And so is the link, which is soon timed right again.
  EXPECT_EQ(crossing_of(9, 0, 25e9, divider), 6);
  EXPECT_TRUE(divider.repays(0.1F, kExpertBytes));
  EXPECT_FALSE(divider.repays(0.01F, kExpertBytes));
}

TEST(MissDivider, SendsAnExpertWithManyTokensAcross) {
  const MissDivider divider;
  EXPECT_EQ(divider.for_link({{{0, 1}}}, kExpertBytes), 0);
  EXPECT_EQ(divider.for_link({{{0, 40}, {1, 1}}}, kExpertBytes), 1);
}

}  // namespace
}  // namespace quern::cuda
