#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"

namespace quern {

/// A request under way: its prompt, its answer so far, and what to sample next. It knows nothing of
/// the cache.
struct Transcript {
  Transcript() = default;
  /// Throws if the request is refused.
  Transcript(Request accepted, int vocabulary, int context);

  int prompt() const { return static_cast<int>(request.prompt.size()); }
  /// The tokens that can be fed. An answer's last is never fed: nothing is to come of it.
  int known() const { return std::min<int>(tokens.size(), std::max(prompt(), end - 1)); }
  /// The first tokens, up to `limit`, without any that is still on the device.
  std::span<const Token> seen(int limit) const;
  /// Whether the next mask depends on a token that is still on the device.
  bool awaits_token() const { return request.constraint && tokens.back() < 0; }
  /// Whether the token after `position` is one of the answer.
  bool samples_at(int position) const { return position + 1 >= prompt() && position + 1 < end; }

  /// Counts `next_output` as handed out in output row `row`, and says how to sample there.
  Sampling hand_out(int row);
  /// Undoes `hand_out` for `position` and all after it.
  void take_back(int position);
  /// Takes what was sampled at the event's position, and fills in its token and its finish.
  void settle(Event& event, Token sampled);

  Request request;
  /// The prompt and the answer so far. A token still on the device is a `sampled_token`.
  std::vector<Token> tokens;
  int read = 0;               ///< the first tokens, which came in prompts
  int end = 0;                ///< the length at which the answer ends
  int next_output = 0;        ///< the first position that has yet to give a token or logits
  std::optional<int> reused;  ///< tokens of the prompt that were cached, once reading has begun

 private:
  void update_mask();

  int vocabulary_ = 0;
  std::vector<uint32_t> mask_;
};

}  // namespace quern
