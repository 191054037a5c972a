#include "cluster/wire.h"

namespace quern::cluster {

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
