#include "hub/recipe.h"

#include <gtest/gtest.h>

#include "gguf/writer.h"
#include "hub/convert.h"
#include "support/errors.h"
#include "support/temp_dir.h"

namespace quern::hub {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

gguf::File model(const std::map<std::string, Shape>& shapes) {
  gguf::File file;
  file.metadata.set("general.architecture", "llama");
  file.metadata.set("llama.block_count", 16U);
  for (const auto& [name, shape] : shapes) {
    file.tensors[name] = float_tensor(name, shape, std::vector(shape.weights(), 0.5F));
  }
  return file;
}

TEST(Recipe, MixesFormatsByRoleLayerAndRowLength) {
  const std::map<std::string, std::pair<Shape, Format>> expected = {
      {"token_embd.weight", {{256, 2}, Format::Q4_K}},
      {"output.weight", {{256, 2}, Format::Q6_K}},
      {"output_norm.weight", {{256}, Format::F32}},
      {"blk.0.attn_q.bias", {{256}, Format::F32}},
      {"blk.0.ffn_gate_inp.weight", {{256, 2}, Format::F32}},
      {"blk.1.attn_v.weight", {{256, 2}, Format::Q6_K}},
      {"blk.2.attn_v.weight", {{256, 2}, Format::Q4_K}},
      {"blk.4.ffn_down_exps.weight", {{256, 2, 2}, Format::Q6_K}},
      {"blk.14.ffn_down.weight", {{576, 2}, Format::Q8_0}},
      {"blk.14.ffn_up.weight", {{576, 2}, Format::Q5_0}},
      {"blk.14.ffn_gate.weight", {{40, 2}, Format::F16}},
  };
  std::map<std::string, Shape> shapes;
  for (const auto& [name, entry] : expected) shapes[name] = entry.first;
  const TempDir folder;
  gguf::write(folder / "in.gguf", model(shapes));
  std::vector<std::string> notes;
  const Reporter reporter{.note = [&](std::string_view line) { notes.emplace_back(line); }};
  convert(folder / "in.gguf", folder / "out.gguf", {"q4_k_m"}, reporter);
  const gguf::File out = gguf::open(folder / "out.gguf");
  for (const auto& [name, entry] : expected) {
    EXPECT_EQ(out.tensors.at(name).format, entry.second) << name;
    EXPECT_THAT(out.tensors.at(name).floats(), testing::Each(testing::FloatNear(0.5, 1e-3)));
  }
  EXPECT_EQ(out.metadata.get<int>("general.file_type"), 15);
  convert(folder / "out.gguf", folder / "again.gguf", {"q8_0"}, reporter);
  EXPECT_THAT(notes, ElementsAre(HasSubstr("3 tensors get a larger"), HasSubstr("1 tensors get"),
                                 HasSubstr("6 quantized tensors are rounded a second time")));
}

TEST(Recipe, TreatsATiedEmbeddingAsTheHead) {
  const gguf::File file = model({{"token_embd.weight", {256, 2}}});
  EXPECT_EQ(wanted_format(find_recipe("Q4_0"), file, "token_embd.weight"), Format::Q6_K);
}

TEST(Convert, NeverOverwritesAnyShardOfItsSource) {
  const TempDir folder;
  const std::array shards = {folder / "m-00001-of-00002.gguf", folder / "m-00002-of-00002.gguf"};
  for (const int number : {0, 1}) {
    gguf::File file = model({{std::to_string(number), {4}}});
    file.metadata.set("split.no", number);
    file.metadata.set("split.count", 2);
    gguf::write(shards[number], file);
  }
  std::filesystem::create_directory_symlink(".", folder / "alias");
  for (const auto& path : {shards[0], shards[1], folder / "alias" / shards[1].filename()}) {
    EXPECT_THAT([&] { convert(shards[0], path); }, refuses("would overwrite the source"));
  }
  convert(shards[1], folder / "joined.gguf");
  EXPECT_EQ(gguf::open(folder / "joined.gguf").tensors.size(), 2);
}

}  // namespace
}  // namespace quern::hub
