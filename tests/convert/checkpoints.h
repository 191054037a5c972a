// Small checkpoints on disk, named and shaped as transformers saves them.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>
#include <vector>

#include "support/temp_dir.h"

namespace quern::hub {

using nlohmann::json;

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

struct Checkpoint {
  struct Array {
    std::vector<int> shape;
    std::vector<float> values;
  };
  using Arrays = std::map<std::string, Array>;

  json config;
  Arrays arrays;

  /// One layer, 8 wide, with two heads and one key head of 4, and a feed-forward width of 3.
  explicit Checkpoint(const std::string& type = "llama")
      : config({{"model_type", type},
                {"vocab_size", 5},
                {"hidden_size", 8},
                {"intermediate_size", 3},
                {"num_hidden_layers", 1},
                {"num_attention_heads", 2},
                {"num_key_value_heads", 1}}) {
    add("model.embed_tokens.weight", {5, 8});
    add("model.norm.weight", {8});
    add("lm_head.weight", {5, 8});
    for (const std::string name : {"input", "post_attention"})
      layer(name + "_layernorm.weight", {8});
    for (const std::string name : {"q", "o"}) layer("self_attn." + name + "_proj.weight", {8, 8});
    for (const std::string name : {"k", "v"}) layer("self_attn." + name + "_proj.weight", {4, 8});
    if (type == "mixtral" || type == "granitemoe") {
      config["num_local_experts"] = 2;
    } else {
      for (const std::string name : {"gate", "up"}) layer("mlp." + name + "_proj.weight", {3, 8});
      layer("mlp.down_proj.weight", {8, 3});
    }
  }

  /// Every weight of a checkpoint is different, unless `first` says where to start counting.
  void add(const std::string& name, const std::vector<int>& shape,
           std::optional<float> first = {}) {
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies()));
    std::iota(values.begin(), values.end(), first.value_or(1000 * arrays.size()));
    arrays[name] = {shape, values};
  }
  void layer(const std::string& name, const std::vector<int>& shape,
             std::optional<float> first = {}) {
    add("model.layers.0." + name, shape, first);
  }

  static std::string file_of(const Arrays& part) {
    json header = {{"__metadata__", {{"format", "pt"}}}};
    std::string data;
    for (const auto& [name, array] : part) {
      const size_t start = data.size();
      data.append(reinterpret_cast<const char*>(array.values.data()), 4 * array.values.size());
      header[name] = {
          {"dtype", "F32"}, {"shape", array.shape}, {"data_offsets", {start, data.size()}}};
    }
    return safetensors_file(header.dump(), data);
  }

  void save(const TempDir& folder) const {
    folder.write("config.json", config.dump());
    folder.write("model.safetensors", file_of(arrays));
  }

  /// Deals the arrays out to a.safetensors and b.safetensors.
  void save_shards(const TempDir& folder) const {
    std::map<std::string, Arrays> shards;
    json places;
    for (const auto& entry : arrays) {
      const std::string shard = places.size() % 2 == 0 ? "a.safetensors" : "b.safetensors";
      places[entry.first] = shard;
      shards[shard].insert(entry);
    }
    for (const auto& [name, part] : shards) folder.write(name, file_of(part));
    folder.write("model.safetensors.index.json", json{{"weight_map", places}}.dump());
    folder.write("config.json", config.dump());
  }
};

}  // namespace quern::hub
