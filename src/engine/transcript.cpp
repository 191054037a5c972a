#include "engine/transcript.h"

#include "base/error.h"
#include "plan/step.h"

namespace quern {
namespace {

bool has_penalty(const SamplingSettings& settings) {
  return settings.repeat_penalty != 1 || settings.presence_penalty != 0 ||
         settings.frequency_penalty != 0;
}

}  // namespace

Transcript::Transcript(Request accepted, int vocabulary, int context)
    : request(std::move(accepted)), read(prompt()), vocabulary_(vocabulary) {
  validate(request, vocabulary, context);
  end = prompt() + std::min(request.max_tokens, context - prompt());
  next_output = std::min(request.logits_from, prompt() - 1);
  tokens.reserve(end);  // steps borrow from it while it grows
  tokens.assign(request.prompt.begin(), request.prompt.end());
  update_mask();
}

std::span<const Token> Transcript::seen(int limit) const {
  size_t size = std::clamp<int>(limit, 0, tokens.size());
  while (size > 0 && tokens[size - 1] < 0) --size;
  return std::span(tokens).first(size);
}

Sampling Transcript::hand_out(int row) {
  const int position = next_output++;
  if (!samples_at(position)) return {};
  const int window = has_penalty(request.sampler) ? request.sampler.penalty_window : 0;
  const std::span<const Token> recent = std::span(tokens).last(std::min(window, position + 1));
  const int index = position + 1 - prompt();
  tokens.push_back(index < request.forced.size() ? request.forced[index] : sampled_token(row));
  return {request.sampler, sampling_key(request.seed, request.choice, position + 1), recent, mask_,
          request.biases};
}

void Transcript::take_back(int position) {
  next_output = std::min(next_output, position);
  tokens.resize(std::max(prompt(), next_output + 1));
}

void Transcript::settle(Event& event, Token sampled) {
  const bool samples = samples_at(event.position);
  if (samples) {
    Token& token = tokens[event.position + 1];
    if (token < 0) token = sampled;
    event.token = token;
  }
  if (samples && event.token == kNoToken) {
    event.finish = Finish::Failed;
    event.error = mask_.empty()
                      ? "no token can be sampled: the model's logits are not finite, so its "
                        "weights may be damaged"
                      : "no token can be sampled: the grammar allows none that the model can write";
  } else if (samples && std::ranges::count(request.end_tokens, event.token) > 0) {
    event.finish = Finish::EndToken;
  } else if (event.position + 1 + samples == end) {
    event.finish = end - prompt() == request.max_tokens ? Finish::TokenLimit : Finish::ContextFull;
  } else if (samples && request.constraint) {
    try {
      request.constraint->accept(event.token);
      update_mask();
    } catch (const Error& error) {
      event.finish = Finish::Failed;
      event.error = error.what();
    }
  }
}

void Transcript::update_mask() {
  if (!request.constraint) return;
  const std::span<const uint32_t> mask = request.constraint->mask();
  mask_.assign(mask.begin(), mask.end());
  // A model may have more rows of logits than its tokenizer has tokens.
  if (!mask_.empty()) mask_.resize(ceil_div(vocabulary_, 32));
}

}  // namespace quern
