#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "state/entries.h"

namespace quern::state {

/// How many tokens two texts start with alike.
int common_length(std::span<const Token> a, std::span<const Token> b);

/// Finds pages by the text that they hold. It is a tree for each scope, with one page in each node;
/// only a leaf may be part filled. Tokens are compared, never hashed, so a hit cannot be wrong.
class Prefixes {
 public:
  explicit Prefixes(int pages) : nodes_(pages) {}

  /// Appends the pages of the longest known prefix of `tokens`, and returns its length.
  int find(std::string_view scope, std::span<const Token> tokens, std::vector<int32_t>& pages);
  /// Learns that `pages` hold `tokens`, and keeps them. Text that is already known keeps the pages
  /// it has.
  void insert(std::string_view scope, std::span<const Token> tokens, std::span<const int32_t> pages,
              Entries& pool);
  /// Forgets a leaf: the stalest with no users, or else any. There must be one.
  void evict(Entries& pool);

  bool empty() const { return by_age_.empty(); }

 private:
  static constexpr int32_t kNoPage = -1;

  struct Key {
    int32_t parent;
    std::string scope;  ///< of a text's first page only
    std::vector<Token> tokens;
    auto operator<=>(const Key&) const = default;
  };
  struct Node {
    std::map<Key, int32_t>::iterator entry;
    std::list<int32_t>::iterator age;
    int children = 0;
  };
  struct Match {
    int32_t page = kNoPage;
    int tokens = 0;
  };

  static Key key_of(int32_t parent, std::string_view scope, std::span<const Token> rest);
  Match closest(const Key& key) const;
  void refresh(int32_t page);

  std::map<Key, int32_t> pages_;
  std::vector<Node> nodes_;    ///< by page
  std::list<int32_t> by_age_;  ///< stalest first
};

}  // namespace quern::state
