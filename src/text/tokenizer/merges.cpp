#include "text/tokenizer/merges.h"

#include <bit>

#include "base/error.h"
#include "base/report.h"

namespace quern::text {

MergeTable::MergeTable(std::span<const std::string> merges, const TokenTable& tokens) {
  require(merges.size() <= kMaxMerges, "the tokenizer has {} merges; the limit is {}",
          merges.size(), kMaxMerges);
  slots_.resize(std::bit_ceil(merges.size() * 3 / 2 + 1));
  std::string joined;
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const std::string_view merge = merges[rank];
    const size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos) {
      fail("merge {}, {}, is not two tokens with a space between them", rank, quote(merge));
    }
    const auto token_of = [&](std::string_view spelling) {
      const Token token = tokens.find(spelling);
      if (token == kNoToken) {
        fail("merge {}, {}, needs {}, which is not in the vocabulary", rank, quote(merge),
             quote(spelling));
      }
      return token;
    };
    const Token left = token_of(merge.substr(0, space));
    const Token right = token_of(merge.substr(space + 1));
    const Token result = token_of(joined.assign(merge).erase(space, 1));
    if (tokens.is_text(result)) slots_[slot_of(left, right)] = {left, right, {rank, result}};
  }
}

size_t MergeTable::slot_of(Token left, Token right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t hash = (left * kGoldenRatio + right) * kGoldenRatio >> 40;
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.left == kNoToken || (slot.left == left && slot.right == right)) return index;
  }
}

}  // namespace quern::text
