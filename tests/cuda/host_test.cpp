// The parts of the back end that need no GPU.
#include <gmock/gmock.h>

#include "backends/cuda/codebooks.h"
#include "backends/cuda/divisor.h"
#include "backends/cuda/fusion.h"
#include "backends/cuda/pack.h"
#include "base/numbers.h"
#include "conformance/random.h"
#include "plan/builder.h"

namespace quern::cuda {
namespace {

TEST(Divisor, DividesEveryNumberExactly) {
  conformance::Random random("divisors");
  std::vector<int> values = {1, 2, 3, 7, 128, 132, (1 << 30) + 1, INT32_MAX};
  for (int i = 0; i < 1000; ++i) values.push_back(1 + random.below(INT32_MAX >> i % 31));
  for (const int value : values) {
    const Divisor divisor(value);
    const int last_multiple = INT32_MAX / value * value;
    for (const int number : {0, value - 1, value, last_multiple - 1, last_multiple, INT32_MAX}) {
      ASSERT_EQ(divisor.quotient(number), number / value) << number << " by " << value;
      ASSERT_EQ(divisor.remainder(number), number % value) << number << " by " << value;
    }
  }
}

void expect_lossless(const Tensor& tensor) {
  const ChunkLayout layout(info(tensor.format));
  const auto columns = static_cast<int>(tensor.shape.columns);
  const int chunks = ceil_div(columns, kChunk);
  std::vector<std::byte> stored(tensor.bytes());
  tensor.read_rows(0, stored);
  const std::vector<float> weights = tensor.floats();

  for (int first = 0; first < tensor.shape.rows; first += kPanelRows) {
    PanelRows rows{};
    for (int row = 0; row < kPanelRows && first + row < tensor.shape.rows; ++row) {
      rows[row] = &stored[(first + row) * tensor.row_bytes()];
    }
    std::vector<uint16_t> packed(chunks * layout.bytes / 2, 0xFFFF);
    pack_panel(tensor.format, rows, columns, reinterpret_cast<std::byte*>(packed.data()));
    for (int i = 0; i < kPanelRows * chunks * kChunk; ++i) {
      const int row = i % kPanelRows;
      const int column = i / kPanelRows;
      const bool real = rows[row] != nullptr && column < columns;
      ASSERT_EQ(weight_at(tensor.format, layout, kAllEntries.data(),
                          &packed[column / kChunk * layout.bytes / 2], row, column % kChunk),
                real ? weights[(first + row) * columns + column] : 0)
          << "row " << first + row << ", column " << column;
    }
  }
}

TEST(Packing, LosesNothingAndAddsNothing) {
  conformance::Random random("packing");
  for (const FormatInfo& format : kFormats) {
    SCOPED_TRACE(format.name);
    EXPECT_EQ(ChunkLayout(format).bytes, held_size(format.format, kPanelRows * kChunk));
    expect_lossless(random.weights(format.format, {kChunk + 3 * format.scheme.block, 21}));
    expect_lossless(random.extreme_weights(format.format, kChunk));
  }
}

TEST(Fusion, FoldsOnlyNormsOfWholeRowsThatOnlyProductsRead) {
  conformance::Random random("fusion");
  PlanBuilder builder;
  const Tensor matrix = random.weights(Format::F32, {8, 8});
  const ValueId x = builder.input(8);
  const auto norm = [&](int length) { return builder.norm(x, random.vector(length, 1, 2), 0); };
  builder.linear(norm(4), matrix);
  builder.linear(builder.output(norm(8)), matrix);
  const ValueId also_residual = norm(8);
  builder.linear(also_residual, matrix, {.residual = also_residual});
  builder.select_rows(norm(8));
  const ValueId folded = norm(8);
  builder.route(folded, matrix, {});
  builder.ffn(folded, {matrix, matrix, matrix});
  const Plan plan = std::move(builder).finish();

  const Fusion fusion(plan);
  EXPECT_THAT(fusion.norms, testing::ElementsAre(testing::Key(folded)));
  const std::vector<int> buffers = assign_buffers(plan, fusion.late_reads).buffer_of;
  EXPECT_EQ(std::ranges::count(buffers, buffers[static_cast<size_t>(x)]), 1);
}

TEST(Fusion, LeavesTheChoiceToExpertsThatFollowAtOnce) {
  conformance::Random random("choices");
  PlanBuilder builder;
  const Tensor router = random.weights(Format::F32, {8, 4});
  const Tensor experts = random.weights(Format::F32, {8, 8, 4});
  const ValueId x = builder.input(8);
  const Routing first = builder.route(x, router, {});
  const Routing second = builder.route(x, router, {});
  for (const Routing& routing : {first, second}) {
    builder.output(builder.experts(x, routing, {experts, experts, experts}));
  }
  builder.output(builder.experts(x, builder.route(x, router, {}), {experts, experts, experts}));
  const Plan plan = std::move(builder).finish();
  EXPECT_THAT(Fusion(plan).routes, testing::ElementsAre(testing::Key(5)));
}

TEST(Fusion, TakesADeltaNetWholeOnlyIfNothingElseReadsWithin) {
  conformance::Random random("nets");
  PlanBuilder builder;
  const ValueId level = builder.input(1);
  const auto add = [&](int dim, bool shown) {
    const ValueId gate = builder.input(dim);
    ValueId x = builder.conv(builder.input(3 * dim), random.weights(Format::F32, {4, 3 * dim}));
    x = builder.delta_scan(x, level, level,
                           {{1, 1, dim, dim}, random.vector(1, -1, 0), random.vector(1, 0, 1)});
    if (shown) builder.output(x);
    x = builder.norm(x, random.vector(dim, 1, 2), 0);
    builder.output(builder.pointwise(Pointwise::Function::TimesSilu, x, gate));
  };
  add(128, true);
  add(128, false);
  add(64, false);
  const Plan plan = std::move(builder).finish();
  const Fusion fusion(plan);
  EXPECT_THAT(fusion.nets, testing::ElementsAre(4));
  EXPECT_EQ(fusion.gates.size(), 3);
}

}  // namespace
}  // namespace quern::cuda
