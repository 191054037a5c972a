// Holds any device's expert cache to the bits of a CPU that has all experts in memory.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/cpu.h"
#include "conformance/random.h"
#include "conformance/runner.h"
#include "plan/builder.h"

namespace quern {

/// Three layers of 24 experts. The first has `format` throughout, and each of the others has it
/// beside formats with other blocks, and an activation of its own.
inline Plan layers_of_experts(conformance::Random& random, Format format) {
  constexpr int kExperts = 24;
  const bool wide = info(format).scheme.block == 256;
  const int width = wide ? 512 : is_float(format) ? 75 : 320;
  const int hidden = wide ? 256 : is_float(format) ? 21 : 192;
  const Format other = is_float(format) ? Format::F32 : wide ? Format::Q5_0 : Format::BF16;
  const auto layer = [&](Format gate, Format up, Format down, Activation activation) {
    return GatedTensors{random.weights(gate, {width, hidden, kExperts}),
                        random.weights(up, {width, hidden, kExperts}),
                        random.weights(down, {hidden, width, kExperts}), activation};
  };
  const auto adjustment = [&](int rows) {
    return AdjustmentTensors{random.vector(kExperts, 0.5F, 2),
                             random.tensor(random.uniform(kExperts, rows))};
  };
  GatedTensors adjusted = layer(other, format, format, Activation::ClampedSilu);
  adjusted.gate_adjustment = adjustment(hidden);
  adjusted.up_adjustment = adjustment(hidden);
  adjusted.down_adjustment = adjustment(width);

  PlanBuilder plan;
  const ValueId x = plan.input(width);
  const Routing routing = plan.routing_input(3);
  const ValueId first = plan.experts(x, routing, layer(format, format, format, Activation::Silu));
  plan.output(first);
  plan.output(plan.experts(first, routing, adjusted, {x}));
  plan.output(plan.experts(x, routing, layer(format, other, other, Activation::GeluTanh)));
  return std::move(plan).finish();
}

inline conformance::Batch routed_batch(conformance::Random& random, int tokens, int width) {
  conformance::Matrix x = random.uniform(tokens, width, 3);
  const conformance::Matrix hard = random.hard(width);
  for (int row = 0; row < hard.rows && tokens > hard.rows; ++row) {
    std::ranges::copy(hard[row], x[row].begin());
  }
  // Some name an expert twice, or none.
  conformance::Matrix ids(tokens, 3);
  for (int slot = 0; slot < 3 * tokens; ++slot)
    ids.set_id(slot / 3, slot % 3, random.below(26) - 1);
  return {.runs = {{.tokens = tokens}}, .inputs = {x, ids, random.uniform(tokens, 3)}};
}

inline void expect_the_cpus_bits(Backend& device, Format format) {
  conformance::Random random(info(format).name);
  const Plan plan = layers_of_experts(random, format);
  int64_t all = 0;
  for (const Tensor& weight : plan.weights) all += weight.held_bytes();
  const auto cpu = cpu::make_backend("", 2);
  conformance::Runner truth(*cpu, plan, {.tokens = 150});
  for (const int64_t bytes : {all / 4, 5 * all}) {
    conformance::Runner cached(device, plan, {.tokens = 150, .expert_bytes = bytes});
    for (const int tokens : {1, 2, 1, 9, 64, 65, 1, 150, 30, 1}) {
      const conformance::Batch batch = routed_batch(random, tokens, plan[plan.inputs[0]].width);
      const conformance::Outcome expected = truth.run(batch);
      const conformance::Outcome found = cached.run(batch);
      for (size_t layer = 0; layer < expected.outputs.size(); ++layer) {
        for (int row = 0; row < tokens; ++row) {
          const auto same = [](float a, float b) {
            return a == b || (std::isnan(a) && std::isnan(b));
          };
          ASSERT_TRUE(
              std::ranges::equal(found.outputs[layer][row], expected.outputs[layer][row], same))
              << info(format).name << ", layer " << layer << ", row " << row << " of " << tokens
              << ", with a cache of " << bytes;
        }
      }
    }
  }
}

}  // namespace quern
