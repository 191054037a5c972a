#include "api/options.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <span>

#include "base/error.h"
#include "base/thread_pool.h"
#include "engine/service.h"

namespace quern::api {
namespace {

// The sizes in version 0.1, which stay when fields are added.
constexpr size_t kFirstLoadOptions = offsetof(quern_load_options, gpu_memory) + sizeof(uint64_t);
constexpr size_t kFirstOptions = offsetof(quern_options, grammar) + sizeof(void*);
/// Beyond it, `size` is surely not the size of a struct.
constexpr size_t kLargestOptions = 1024;

void check_size(size_t size, size_t first) {
  require(size >= first && size <= kLargestOptions,
          "the options' size is {}; set it to the size of their struct", size);
}

/// The caller's struct, which an older or a newer header may have declared, on top of `defaults`.
template <typename Options>
Options overlay(const Options* given, Options defaults, size_t first) {
  if (given == nullptr) return defaults;
  check_size(given->size, first);
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  const size_t known = std::min(bytes.size(), sizeof(Options));
  require(std::ranges::all_of(bytes.subspan(known), [](char byte) { return byte == 0; }),
          "the options set a field that Quern {} does not have; upgrade it", quern_version());
  std::memcpy(&defaults, given, known);
  return defaults;
}

Format cache_format(const char* name) {
  if (name == nullptr) return Format::F16;
  const std::optional<Format> format = format_from_name(name);
  require(format == Format::F16 || format == Format::Q8_0,
          "the cache's type is {}; it must be f16 or q8_0", quote(name));
  return *format;
}

quern_options defaults_for(const Sampler& sampler) {
  return {.size = sizeof(quern_options),
          .seed = QUERN_RANDOM_SEED,
          .max_tokens = QUERN_NO_LIMIT,
          .temperature = sampler.temperature,
          .top_k = sampler.top_k,
          .top_p = sampler.top_p,
          .min_p = sampler.min_p,
          .repeat_penalty = sampler.repeat_penalty,
          .presence_penalty = sampler.presence_penalty,
          .frequency_penalty = sampler.frequency_penalty,
          .repeat_last_n = sampler.penalty_window};
}

Sampler sampler_of(const quern_options& options) {
  return {{.temperature = options.temperature,
           .top_k = options.top_k,
           .top_p = options.top_p,
           .min_p = options.min_p,
           .repeat_penalty = options.repeat_penalty,
           .presence_penalty = options.presence_penalty,
           .frequency_penalty = options.frequency_penalty},
          options.repeat_last_n};
}

}  // namespace

LoadSettings read_load_options(const char* name, const quern_load_options* options) {
  const quern_load_options given = overlay(options, {}, kFirstLoadOptions);
  const auto count = [](std::string_view what, int value, int most) {
    require(value >= 0 && value <= most, "{} is {}; it must be from 1 to {}, or 0 for the default",
            what, value, most);
    return value;
  };
  LoadSettings settings = {.name = name};
  if (given.type != nullptr) settings.type = given.type;
  if (given.chat_template != nullptr) settings.chat_template = given.chat_template;

  LoadOptions& engine = settings.engine;
  if (given.device != nullptr) engine.device = given.device;
  engine.key_format = cache_format(given.cache_type_k);
  engine.value_format = cache_format(given.cache_type_v);
  engine.threads = count("threads", given.threads, kMaxThreads);
  engine.context = count("context", given.context, kMaxContext);
  engine.cache_tokens = count("cache_tokens", given.cache_tokens, kNoLimit);
  engine.memory = given.memory;
  engine.gpu_memory = given.gpu_memory;
  if (given.sequences != 0) engine.sequences = count("sequences", given.sequences, kMaxSequences);
  return settings;
}

Settings read_options(const quern_options* options, const Sampler& sampler) {
  const quern_options given = overlay(options, defaults_for(sampler), kFirstOptions);
  Settings settings;
  settings.request.max_tokens = given.max_tokens;
  settings.request.sampler = sampler_of(given);
  settings.request.seed = given.seed == QUERN_RANDOM_SEED ? std::random_device()() : given.seed;
  require(given.stop != nullptr || given.stop_count == 0, "the stop strings are null");
  for (const char* stop : std::span(given.stop, given.stop_count)) {
    require(stop != nullptr && *stop != '\0', "a stop string cannot be empty");
    settings.answer.stops.emplace_back(stop);
  }
  if (given.json_schema != nullptr) settings.answer.schema = given.json_schema;
  if (given.grammar != nullptr) settings.answer.grammar = given.grammar;
  return settings;
}

void write_options(quern_options& options, size_t size, const Sampler& sampler) {
  check_size(size, kFirstOptions);
  quern_options defaults = defaults_for(sampler);
  defaults.size = size;
  std::memset(&options, 0, size);
  std::memcpy(&options, &defaults, std::min(size, sizeof defaults));
}

}  // namespace quern::api
