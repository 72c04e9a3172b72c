#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/types.h"

namespace treadle {

/// The start of a sequence, as far as the cache is concerned.
struct Prefix {
  std::string_view partition;
  std::span<const TokenId> tokens;
  int prompt_length = 0;  ///< Of the whole sequence.
};

/// A tree of full pages, in which a path from the root spells a prefix. Children are ordered by
/// their tokens and nothing is hashed, so no input can collide or make a look-up slow.
class PrefixIndex {
 public:
  explicit PrefixIndex(int page_size) : page_size_(page_size) {}

  /// The longest run of pages that spell the start of the prefix.
  std::vector<PageId> find(Prefix prefix) const;

  /// Adds the last page of `path`; the others are in the index and spell the start of the prefix.
  /// Returns the page that now holds those positions: an older one, if there is one.
  PageId insert(Prefix prefix, std::span<const PageId> path);

  /// Removes a page, if it is here. It must have no children.
  void erase(PageId page);

 private:
  using Children = std::map<std::string, PageId, std::less<>>;

  struct Node {
    Children children;
    Children* siblings = nullptr;  ///< Null unless the page is in the index.
    Children::iterator entry;
  };

  std::string key(Prefix prefix, size_t depth) const;

  size_t page_size_;
  Children roots_;
  std::deque<Node> nodes_;  ///< By page. A deque, so that nodes stay put as it grows.
};

}  // namespace treadle
