#include "support/cached_experts.h"

namespace quern {
namespace {

using StoredExperts = testing::TestWithParam<Format>;

TEST_P(StoredExperts, GiveTheBitsOfThoseInMemory) {
  expect_the_cpus_bits(*cpu::make_backend("", 3), GetParam());
}

INSTANTIATE_TEST_SUITE_P(, StoredExperts, testing::Values(Format::F16, Format::MXFP4, Format::Q4_K),
                         [](const auto& test) {
                           return std::string(quern::info(test.param).name);
                         });

}  // namespace
}  // namespace quern
