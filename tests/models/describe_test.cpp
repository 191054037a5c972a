// What the plans compute is compared with transformers in tests/oracle/test_logits.py.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "models/model.h"
#include "support/errors.h"
#include "support/notes.h"
#include "support/tiny_model.h"

namespace quern::models {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

template <typename Op>
std::vector<Op> all(const Model& model) {
  std::vector<Op> found;
  for (const Operation& operation : model.plan.operations) {
    if (const Op* op = std::get_if<Op>(&operation)) found.push_back(*op);
  }
  return found;
}

using Keys = std::vector<std::pair<std::string, gguf::Value>>;

gguf::File with(const Keys& keys, const TinyModel& tiny = {}) {
  gguf::File file = tiny.file();
  for (const auto& [key, value] : keys) file.metadata.set(tiny.architecture + "." + key, value);
  return file;
}

Rope rope_of(const gguf::File& file) { return all<RopeStore>(describe(file)).front().rope; }

TEST(Describe, EveryArchitectureUsesEveryTensorOnceAndSaysNothing) {
  for (const std::string_view name : architectures()) {
    const gguf::File file = TinyModel{std::string(name), name.ends_with("moe") ? 4 : 0}.file();
    Notes notes;
    const Model model = describe(file, notes.reporter);
    EXPECT_EQ(model.plan.weights.size(), file.tensors.size()) << name;
    EXPECT_EQ(model.vocabulary(), TinyModel::kVocabulary);
    EXPECT_EQ(all<Sample>(model).at(0).logits, model.logits());
    EXPECT_THAT(notes.lines, IsEmpty());
  }
}

TEST(Describe, OnlyOutputRowsGoOnAfterTheLastAttention) {
  std::string names;
  for (const Operation& operation : describe(TinyModel{.experts = 4}.file()).plan.operations) {
    names += std::string(name_of(operation)) + " ";
  }
  EXPECT_EQ(names,
            "embed norm linear rope_store attention linear norm route experts "
            "norm linear rope_store attention select_rows select_rows linear norm route experts "
            "norm linear sample ");
}

TEST(Describe, ATiedHeadIsTheEmbeddingItself) {
  const Model model = describe(TinyModel{.tied = true}.file());
  EXPECT_EQ(all<Linear>(model).back().projections[0].weight, all<Embed>(model)[0].table);
}

TEST(Describe, WindowsFollowThePattern) {
  const auto windows = [](const Keys& keys) {
    const auto layers = all<Attention>(describe(with(keys)));
    return std::pair(layers[0].window, layers[1].window);
  };
  EXPECT_EQ(windows({}), std::pair(0, 0));
  EXPECT_EQ(windows({{"attention.sliding_window", 7}}), std::pair(7, 7));
  EXPECT_EQ(windows({{"attention.sliding_window", 7},
                     {"attention.sliding_window_pattern", std::vector{false, true}}}),
            std::pair(0, 7));
}

TEST(Describe, RoutingFollowsTheMetadata) {
  const Route route = all<Route>(describe(with(
      {{"expert_weights_norm", false}, {"expert_weights_scale", 2.5F}, {"expert_gating_func", 2}},
      {.experts = 4})))[0];
  EXPECT_FALSE(route.renormalize);
  EXPECT_EQ(route.scale, 2.5F);
  EXPECT_EQ(route.scoring, Route::Scoring::Sigmoid);
}

TEST(Describe, RopeScalingIsFoldedIntoTheFrequencies) {
  const Keys two_pairs = {{"rope.dimension_count", 4}};
  EXPECT_THAT(rope_of(with(two_pairs)).frequencies, ElementsAre(1, testing::DoubleEq(0.01)));
  for (const char* key : {"rope.scaling.factor", "rope.scale_linear"}) {
    EXPECT_THAT(rope_of(with({two_pairs[0], {key, 4.0F}})).frequencies,
                ElementsAre(0.25, testing::DoubleEq(0.0025)));
  }
  gguf::File file = with({two_pairs[0], {"rope.scaling.attn_factor", 1.5F}});
  file.tensors["rope_freqs.weight"] = float_tensor("rope_freqs.weight", {2}, {{1, 8}});
  EXPECT_THAT(rope_of(file).frequencies, ElementsAre(1, testing::DoubleEq(0.00125)));
  EXPECT_EQ(rope_of(file).magnitude, 1.5F);

  file.tensors["rope_freqs.weight"] = float_tensor("rope_freqs.weight", {2}, {{1, 0}});
  EXPECT_THAT([&] { describe(file); }, refuses("rope_freqs.weight holds 0"));
}

TEST(Describe, RefusesMetadataByName) {
  const std::string yarn = "yarn";
  const std::vector<std::pair<Keys, std::string>> cases = {
      {{{"block_count", 0}}, "llama.block_count is missing or 0"},
      {{{"block_count", 4'000'000'000U}}, "llama.block_count is 4000000000"},
      {{{"block_count", 3}}, "tensor blk.2.attn_norm.weight is missing"},
      {{{"block_count", 1}}, "\"blk.1.attn_k.weight\" has no place"},
      {{{"block_count", std::string("2")}}, "llama.block_count"},
      {{{"context_length", -1}}, "llama.context_length is -1"},
      {{{"embedding_length", 128}}, "has shape [64, 287], but the metadata asks for [128, 287]"},
      {{{"feed_forward_length", 32}}, "blk.0.ffn_gate.weight has shape"},
      {{{"vocab_size", 288}}, "llama.vocab_size is 288, but token_embd.weight has 287 rows"},
      {{{"attention.head_count", 0}}, "llama.attention.head_count is missing or 0"},
      {{{"attention.head_count_kv", 0}}, "head_count_kv is 0"},
      {{{"attention.head_count_kv", 3}}, "does not divide the 4 heads"},
      {{{"attention.key_length", 1 << 30}}, "key_length is 1073741824"},
      {{{"attention.layer_norm_rms_epsilon", NAN}}, "layer_norm_rms_epsilon"},
      {{{"attention.layer_norm_rms_epsilon", -1.0F}}, "must be a positive number"},
      {{{"attention.causal", false}}, "llama.attention.causal is false"},
      {{{"attention.max_alibi_bias", 8.0F}}, "sets \"llama.attention.max_alibi_bias\""},
      {{{"attention.sliding_window_pattern", std::vector{true}}}, "1 entries for 2 layers"},
      {{{"attention.sliding_window_pattern", std::vector{true, true}}},
       "sliding_window is missing"},
      {{{"final_logit_softcapping", 30.0F}}, "sets \"llama.final_logit_softcapping\""},
      {{{"residual_scale", 0.2F}}, "sets \"llama.residual_scale\""},
      {{{"expert_used_count", 2}}, "sets \"llama.expert_used_count\""},
      {{{"expert_count", 2000}}, "llama.expert_count is 2000"},
      {{{"expert_count", 4}, {"expert_used_count", 5}}, "used_count is 5; it must be from 1 to 4"},
      {{{"rope.dimension_count", 34}}, "dimension_count is 34"},
      {{{"rope.dimension_count", 7}}, "must be even"},
      {{{"rope.freq_base", 0.0F}}, "freq_base is 0"},
      {{{"rope.scaling.type", std::string("longrope")}}, "is \"longrope\""},
      {{{"rope.scaling.type", yarn}}, "rope.scaling.factor is missing"},
      {{{"rope.scaling.type", yarn},
        {"rope.scaling.factor", 4.0F},
        {"rope.scaling.yarn_log_multiplier", 0.1F}},
       "yarn_log_multiplier"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { describe(with(test.first)); }, refuses(test.second));
  }
}

TEST(Describe, RefusesWhatIsNotAWholeKnownModel) {
  EXPECT_THAT([] { describe(TinyModel{"mamba"}.file()); },
              refuses("\"mamba\" is not supported; Quern runs granitemoe, llama"));
  gguf::File file = TinyModel{}.file();
  file.metadata.set("tokenizer.ggml.tokens", std::vector<std::string>(300));
  EXPECT_THAT([&] { describe(file); }, refuses("the tokenizer has 300 tokens"));
  file.tensors.clear();
  EXPECT_THAT([&] { describe(file); }, refuses("no weights"));
  file.metadata.set("general.type", std::string("adapter"));
  EXPECT_THAT([&] { describe(file); }, refuses("\"adapter\", not a whole model"));
}

TEST(Describe, NotesWhatItAssumesOrSkips) {
  gguf::File file = with({{"colour", 3}, {"expert_group_count", 0}, {"pooling_type", 1}});
  file.metadata.erase("llama.rope.freq_base");
  TinyModel{}.add(file, "v.patch_embd.weight", {4});
  Notes notes;
  describe(file, notes.reporter);
  EXPECT_THAT(notes.lines,
              ElementsAre(HasSubstr("freq_base is missing; using 10000"),
                          HasSubstr("1 unknown metadata key(s), such as \"llama.colour"),
                          HasSubstr("v.patch_embd.weight")));
}

TEST(Describe, NoValueOfAnyKeyDoesWorseThanARefusal) {
  const std::vector<gguf::Value> values = {0,
                                           1,
                                           -1,
                                           3,
                                           1024,
                                           1 << 20,
                                           std::numeric_limits<int>::max(),
                                           ~uint64_t{0},
                                           1e38F,
                                           1e-42F,
                                           INFINITY,
                                           true,
                                           std::string(),
                                           std::vector{1, 2}};
  const gguf::File good = TinyModel{"granitemoe", 4}.file();
  int refused = 0;
  for (const auto& [key, original] : good.metadata.entries()) {
    for (const gguf::Value& value : values) {
      gguf::File file = good;
      file.metadata.set(key, value);
      try {
        EXPECT_EQ(describe(file).plan.weights.size(), good.tensors.size()) << key;
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace quern::models
