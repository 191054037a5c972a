#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/guarded.h"
#include "cpu/tier_test.h"

namespace quern::cpu {
namespace {

using RowKernel = TierTest;

TEST_P(RowKernel, ExpIsWithinTwoUnitsInTheLastPlace) {
  std::vector<float> in;
  for (int i = -87'000; i <= 88'000; i += 7) in.push_back(static_cast<float>(i) / 1000);
  std::vector<float> out(in.size());
  kernels().rows.exp(in, 0, out.data());
  for (size_t i = 0; i < in.size(); ++i) {
    const double exact = std::exp(double{in[i]});
    ASSERT_NEAR(out[i], exact, 2 * std::ldexp(1.0, std::ilogb(exact) - 23)) << in[i];
  }
}

TEST_P(RowKernel, ExpHasExactEnds) {
  std::vector<float> values = {0, -INFINITY, -1000, 1000, NAN};
  kernels().rows.exp(values, 0, values.data());
  EXPECT_EQ(values[0], 1);
  EXPECT_EQ(values[1], 0);
  EXPECT_EQ(values[2], 0);
  EXPECT_EQ(values[3], INFINITY);
  EXPECT_TRUE(std::isnan(values[4]));
}

TEST_P(RowKernel, TailsStayInBoundsAndMatchBodies) {
  std::vector<float> whole(64);
  std::iota(whole.begin(), whole.end(), -9.25F);
  std::vector<float> gated(whole.size());
  kernels().rows.gate(Activation::Silu, whole, whole.data(), gated.data());
  for (size_t size = 2; size <= 40; ++size) {
    const Guarded<float> in(size);
    const Guarded<float> out(size);
    std::copy_n(whole.begin(), size, in.data());
    kernels().rows.gate(Activation::Silu, in.span(), in.data(), out.data());
    EXPECT_TRUE(std::ranges::equal(out.span(), std::span(gated).first(size))) << size;

    kernels().rows.norm(in.span(), in.span(), 0, out.data());
    const double squares = std::inner_product(in.data(), in.data() + size, in.data(), 0.0);
    const double last = in.span().back() * in.span().back() / std::sqrt(squares / size);
    EXPECT_NEAR(out.span().back(), last, 1e-6 * last);

    const float sum = kernels().rows.exp(in.span(), 30, out.data());
    EXPECT_NEAR(sum, std::accumulate(out.data(), out.data() + size, 0.0), 1e-6 * sum);
  }
}

TEST_P(RowKernel, AttentionStaysWithinAPage) {
  for (const PagePart part : {PagePart{Format::F16, 40}, PagePart{Format::Q8_0, 96}}) {
    const PageLayout layout = {part, part};
    const Guarded<std::byte> page(layout.head_bytes());
    std::ranges::fill(page.span(), std::byte{});
    const Guarded<float> head(part.dim);
    for (int slot = 0; slot < kPageTokens; ++slot) {
      std::ranges::fill(head.span(), slot == 0 ? 0.0F : 127.0F);
      kernels().attention.store(layout, head.data(), head.data(), slot, page.data());
    }
    std::ranges::fill(head.span(), 0.0F);
    const Guarded<float> out(part.dim);
    const Guarded<float> scratch(part.padded_dim());
    const Attention op{};
    const int32_t number = 0;
    const AttentionTask::Query query = {head.data(), out.data(), kPageTokens - 1, 0, -INFINITY};
    kernels().attention.attend(
        {&op, layout, page.data(), 0, {&number, 1}, {&query, 1}, scratch.data()});
    for (const float mean : out.span()) EXPECT_EQ(mean, 127.0F * 63 / 64);
  }
}

QUERN_ON_EVERY_TIER(RowKernel);

}  // namespace
}  // namespace quern::cpu
