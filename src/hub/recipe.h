#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "gguf/file.h"

namespace quern::hub {

/// A file type. Its mix of formats is the one that the name stands for in published files.
struct Recipe {
  std::string_view name;
  uint32_t file_type;  ///< for `general.file_type`
  Format most;         ///< the format of most matrices
  Format head;         ///< of the output head
  Format sensitive;    ///< of value and down projections, in about half of the layers
};

inline constexpr auto kRecipes = std::to_array<Recipe>({
    {"f32", 0, Format::F32, Format::F32, Format::F32},
    {"f16", 1, Format::F16, Format::F16, Format::F16},
    {"bf16", 32, Format::BF16, Format::BF16, Format::BF16},
    {"q8_0", 7, Format::Q8_0, Format::Q8_0, Format::Q8_0},
    {"q6_k", 18, Format::Q6_K, Format::Q6_K, Format::Q6_K},
    {"q5_k_m", 17, Format::Q5_K, Format::Q6_K, Format::Q6_K},
    {"q4_k_m", 15, Format::Q4_K, Format::Q6_K, Format::Q6_K},
    {"q4_0", 2, Format::Q4_0, Format::Q6_K, Format::Q4_0},
});

/// Letter case is ignored. Throws with the list of names.
const Recipe& find_recipe(std::string_view name);

/// The format that `recipe` asks for, for the tensor of `file` that is called `name`.
Format wanted_format(const Recipe& recipe, const gguf::File& file, std::string_view name);

/// `wanted`, or a format at least as exact whose blocks divide `columns`.
Format fitting_format(Format wanted, int64_t columns);

}  // namespace quern::hub
