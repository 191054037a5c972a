#include "cluster/wire.h"

namespace quern::cluster {

Writer& Writer::put_texts(std::span<const std::string> texts) {
  put(texts.size());
  for (const std::string& text : texts) put_list(text);
  return *this;
}

Writer& Writer::put_step(const Step& step) {
  put_list(step.tokens).put_list(step.output_rows).put(step.spans.size());
  for (const Span& span : step.spans) {
    put(span.tokens).put(span.first_position).put_list(span.pages).put(span.slot);
    put(span.generated).put_list(span.window_pages);
  }
  put(step.sampling.size());
  for (const auto& [settings, key, recent, mask, biases] : step.sampling) {
    put(settings).put(key).put_list(recent).put_list(mask).put_list(biases);
  }
  return *this;
}

std::string_view Reader::get_text() {
  const std::span letters = get_list<char>();
  return {letters.data(), letters.size()};
}

std::vector<std::string> Reader::get_texts() {
  std::vector<std::string> texts;
  for (auto count = get<size_t>(); count > 0; --count) texts.emplace_back(get_text());
  return texts;
}

// The items of a list in braces are read in order.
Step Reader::get_step() {
  Step step = {.tokens = get_list<Token>(), .output_rows = get_list<int>()};
  for (auto count = get<size_t>(); count > 0; --count) {
    spans_.push_back({get<int>(), get<int>(), get_list<int32_t>(), get<int>(), get<bool>(),
                      get_list<int32_t>()});
  }
  for (auto count = get<size_t>(); count > 0; --count) {
    sampling_.push_back({get<SamplingSettings>(), get<uint64_t>(), get_list<Token>(),
                         get_list<uint32_t>(), get_list<Bias>()});
  }
  step.spans = spans_;
  step.sampling = sampling_;
  return step;
}

}  // namespace quern::cluster
