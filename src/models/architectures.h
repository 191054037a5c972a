// One function for each architecture, in a file of its name. model.cpp lists them.
#pragma once

#include "models/decoder.h"

namespace quern::models {

Model describe_llama(Reader& file);
Model describe_qwen2(Reader& file);
Model describe_qwen3(Reader& file);
Model describe_qwen3moe(Reader& file);
Model describe_granitemoe(Reader& file);

}  // namespace quern::models
