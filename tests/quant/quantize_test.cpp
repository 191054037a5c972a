#include "quant/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <random>

#include "base/half.h"
#include "quant/pack.h"
#include "quant/unpack.h"
#include "support/errors.h"

namespace quern {
namespace {

std::vector<float> normal(size_t count, float mean = 0, float deviation = 0.02F) {
  std::mt19937 random(1);
  std::normal_distribution<float> draw(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = draw(random);
  return values;
}

std::vector<float> rounded(Format format, const std::vector<float>& weights) {
  std::vector<float> values(weights.size());
  dequantize(format, quantize(format, weights).data(), values);
  return values;
}

double relative_error(std::span<const float> values, std::span<const float> truth) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    error += std::pow(double{values[i]} - truth[i], 2);
    size += std::pow(truth[i], 2);
  }
  return std::sqrt(error / size);
}

/// What needs no search: each group's grid spans its weights, with scales kept exact.
std::vector<float> plainly_rounded(const Scheme& scheme, std::vector<float> weights) {
  for (size_t first = 0; first < weights.size(); first += scheme.group) {
    const std::span group(&weights[first], scheme.group);
    const auto [low, high] = std::ranges::minmax(group);
    const float top = (1 << scheme.code_bits) - 1 - scheme.zero;
    const float start = scheme.offsets ? low : 0;
    const float step = (scheme.offsets ? high - low : std::max(high, -low)) / top;
    for (float& weight : group) weight = start + step * std::round((weight - start) / step);
  }
  return weights;
}

class Quantizer : public testing::TestWithParam<Format> {
 protected:
  const Format format = GetParam();
  const Scheme& scheme = info(format).scheme;
};

INSTANTIATE_TEST_SUITE_P(, Quantizer,
                         testing::Values(Format::Q4_0, Format::Q4_1, Format::Q5_0, Format::Q5_1,
                                         Format::Q8_0, Format::Q4_K, Format::Q5_K, Format::Q6_K),
                         [](const auto& test) {
                           return std::string(quern::info(test.param).name);
                         });

TEST_P(Quantizer, PackingUndoesUnpacking) {
  std::mt19937 random(2);
  std::vector<std::byte> blocks(byte_size(format, kChunk));
  for (int round = 0; round < 50; ++round) {
    for (std::byte& byte : blocks) byte = static_cast<std::byte>(random());
    Unpacked chunk;
    unpack(format, blocks.data(), kChunk, chunk);
    std::vector<std::byte> again(blocks.size(), std::byte{0xFF});
    pack(format, chunk, kChunk, again.data());
    ASSERT_EQ(again, blocks);
  }
}

TEST_P(Quantizer, BeatsPlainRoundingAtAnyMagnitude) {
  for (const float deviation : {0.002F, 0.02F, 1.0F, 1e4F}) {
    const std::vector<float> weights = normal(64 * kChunk + scheme.block, 0, deviation);
    EXPECT_LT(relative_error(rounded(format, weights), weights),
              relative_error(plainly_rounded(scheme, weights), weights))
        << deviation;
  }
}

TEST_P(Quantizer, CopesWithAwkwardBlocks) {
  std::vector<std::vector<float>> cases = {normal(kChunk, 5), normal(kChunk, -5)};
  for (const float value : {1.0F, -1.0F, kMaxF16, -kMaxF16}) {
    cases.emplace_back(kChunk, value);
    cases.emplace_back(kChunk, 0.0F)[77] = value;
    cases.emplace_back(normal(kChunk))[200] = 100 * std::copysign(1.0F, value);
    for (int i = 0; float& weight : cases.emplace_back(kChunk)) weight = ++i % 2 ? value : -value;
  }
  for (const std::vector<float>& weights : cases) {
    EXPECT_LT(relative_error(rounded(format, weights), weights), 2.0 / (1 << scheme.code_bits))
        << "case " << &weights - cases.data();
  }
  EXPECT_THAT(rounded(format, std::vector(kChunk, 0.0F)), testing::Each(0.0F));
  for (const float tiny : {1e-9F, 1e-20F, 1e-42F}) {
    EXPECT_THAT(rounded(format, normal(kChunk, 0, tiny)),
                testing::Each(testing::FloatNear(0, 10 * tiny)));
  }
}

TEST_P(Quantizer, GivesTheSameBytesOnAnyThreadsAndFromAnyStart) {
  const std::vector<float> weights = normal(150 * kChunk);
  const Tensor tensor = float_tensor("t", {kChunk, 150}, weights);
  const std::vector<std::byte> whole = quantize(format, weights);
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    std::vector<std::byte> rest(whole.size() - info(format).block_bytes);
    read_as(format, tensor, scheme.block, rest, pool);
    EXPECT_TRUE(std::equal(rest.rbegin(), rest.rend(), whole.rbegin()));
  }
}

TEST(Quantize, RefusesByNameWhatAFormatCannotHold) {
  ThreadPool pool(1);
  const auto storing = [&](Format format, float weight) {
    return [&pool, format, weight] {
      std::vector<float> weights(kChunk);
      weights.back() = weight;
      std::vector<std::byte> out(byte_size(format, kChunk));
      read_as(format, float_tensor("bad", {kChunk}, weights), 0, out, pool);
    };
  };
  for (const FormatInfo& entry : kFormats) {
    if (!can_quantize(entry.format)) {
      EXPECT_THAT(storing(entry.format, 1), refuses("no quantizer for"));
      continue;
    }
    EXPECT_THAT(storing(entry.format, NAN), refuses("\"bad\": a weight is nan"));
    EXPECT_THAT(storing(entry.format, -INFINITY), refuses("\"bad\": a weight is -inf"));
    if (entry.format == Format::F32) continue;
    const float large = entry.format == Format::BF16 ? FLT_MAX : 70000;
    EXPECT_THAT(storing(entry.format, large), refuses("too large for"));
  }
  EXPECT_THAT(rounded(Format::BF16, {0x1p100F}), testing::ElementsAre(0x1p100F));
}

TEST(Quantize, FloatsRoundToNearestEven) {
  EXPECT_THAT(rounded(Format::F16, {2049, 2051, -kMaxF16}),
              testing::ElementsAre(2048, 2052, -kMaxF16));
  EXPECT_THAT(rounded(Format::BF16, {257, 259}), testing::ElementsAre(256, 260));
}

TEST(Quantize, EightBitCodesCanBeNegated) {
  const std::vector<std::byte> blocks = quantize(Format::Q8_0, normal(256 * kChunk));
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (i % info(Format::Q8_0).block_bytes < 2) continue;
    ASSERT_NE(blocks[i], std::byte{0x80});
  }
}

}  // namespace
}  // namespace quern
