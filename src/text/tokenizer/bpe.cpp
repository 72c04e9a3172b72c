#include "text/tokenizer/bpe.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <span>
#include <utility>

#include "text/tokenizer/unicode.h"

namespace treadle::tokenizer {
namespace {

/// A power of two that `count` entries fill at most half of.
size_t table_size(size_t count) { return std::bit_ceil(2 * count + 1); }

uint32_t hash_of(std::string_view text) { return std::hash<std::string_view>{}(text); }

size_t pair_index(uint8_t first, uint8_t second) { return size_t{first} << 8 | second; }

}  // namespace

void TokenStrings::set(TokenId token, std::string_view text) {
  if (token >= size()) spans_.resize(token + 1);
  spans_[token] = {static_cast<uint32_t>(bytes_.size()), static_cast<uint32_t>(text.size())};
  bytes_ += text;
}

Bpe::Bpe(TokenStrings vocabulary, size_t merge_count, const BpeOptions& options)
    : options_(options),
      vocabulary_(std::move(vocabulary)),
      entries_(table_size(vocabulary_.size())),
      merges_(table_size(merge_count)),
      longest_(size_t{1} << 16, 1),
      whole_(vocabulary_.size()) {
  for (TokenId token = 0; token < vocabulary_.size(); ++token) {
    const std::string_view text = vocabulary_[token];
    const uint32_t hash = hash_of(text);
    if (!text.empty()) entries_[entry_index(text, hash)] = {hash, token};
    if (text.size() < 2) continue;
    uint32_t& longest = longest_[pair_index(text[0], text[1])];
    longest = std::max<uint32_t>(longest, text.size());
  }
  for (int byte = 0; byte < 256; ++byte) {
    byte_tokens_[byte] = options.byte_level      ? find(std::string(1, static_cast<char>(byte)))
                         : options.byte_fallback ? find(fmt::format("<0x{:02X}>", byte))
                                                 : kNoToken;
    if (!options.byte_level && byte_tokens_[byte] == kNoToken &&
        find(std::string(1, static_cast<char>(byte))) == kNoToken) {
      spells_words_ = false;
    }
  }
}

size_t Bpe::entry_index(std::string_view text, uint32_t hash) const {
  const size_t mask = entries_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Entry& entry = entries_[index];
    if (entry.token == kNoToken || (entry.hash == hash && vocabulary_[entry.token] == text)) {
      return index;
    }
  }
}

size_t Bpe::merge_index(TokenId left, TokenId right) const {
  const uint64_t hash = (static_cast<uint64_t>(left) << 24 ^ right) * 0x9e3779b97f4a7c15 >> 32;
  const size_t mask = merges_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Merge& merge = merges_[index];
    if (merge.rank == kNoRank || (merge.left == left && merge.right == right)) return index;
  }
}

TokenId Bpe::find(std::string_view text) const {
  return entries_[entry_index(text, hash_of(text))].token;
}

bool Bpe::add_merge(std::string_view joined, size_t left_length) {
  const Merge merge{find(joined.substr(0, left_length)), find(joined.substr(left_length)),
                    find(joined), merge_count_++};
  if (merge.left == kNoToken || merge.right == kNoToken || merge.joined == kNoToken) return false;
  merges_[merge_index(merge.left, merge.right)] = merge;
  if (options_.byte_fallback && joined.find("<0x") != joined.npos) spells_words_ = false;
  return true;
}

void Bpe::encode(std::string_view word, std::vector<TokenId>& tokens) const {
  const TokenId token = find(word);
  if (token != kNoToken &&
      (options_.ignore_merges || whole_[token].load(std::memory_order_relaxed))) {
    tokens.push_back(token);
    return;
  }
  const size_t first = tokens.size();
  spell(word, tokens);
  if (tokens.size() - first > kWindowSymbols) {
    merge_in_windows(tokens, first);
  } else {
    merge(tokens, first, nullptr);
  }
  if (tokens.size() == first + 1 && tokens.back() == token) {
    whole_[token].store(true, std::memory_order_relaxed);
  }
}

/// The fewest steps that cross the word, if none is longer than a token that could begin there.
size_t Bpe::fewest_tokens(std::string_view word, size_t enough) const {
  if (!spells_words_ || find(word) != kNoToken) return 0;
  size_t count = 0;
  size_t covered = 0;  // The most bytes that `count` tokens can hold,
  size_t reach = 0;    // and that one more can.
  size_t began = 0;    // The first byte that needed `count` tokens.
  size_t at = 0;
  uint8_t previous = 0;
  for (const uint8_t byte : word) {
    if (options_.byte_level && byte_tokens_[byte] == kNoToken) continue;
    if (at > 0) {
      // A token that began at the last byte is either the latest counted or the next.
      const size_t end = at - 1 + longest_[pair_index(previous, byte)];
      size_t& bound = at - 1 == began ? covered : reach;
      bound = std::max(bound, end);
    }
    if (at >= covered) {
      if (++count > enough) break;
      began = at;
      covered = std::max(reach, at + 1);
    }
    previous = byte;
    ++at;
  }
  return count;
}

/// Appends the tokens that merging starts from.
void Bpe::spell(std::string_view word, std::vector<TokenId>& tokens) const {
  const auto byte_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
  for (bool after_unknown = false; !word.empty();) {
    const auto unit = word.substr(0, options_.byte_level ? 1 : first_character(word).length);
    word.remove_prefix(unit.size());
    const size_t count = tokens.size();
    if (const TokenId token = options_.byte_level ? kNoToken : find(unit); token != kNoToken) {
      tokens.push_back(token);
    } else if (std::ranges::find(unit, kNoToken, byte_token) == unit.end()) {
      for (const char byte : unit) tokens.push_back(byte_token(byte));
    }
    const bool unknown = tokens.size() == count;
    if (unknown && options_.unknown != kNoToken && !(after_unknown && options_.fuse_unknown)) {
      tokens.push_back(options_.unknown);
    }
    after_unknown = unknown;
  }
}

/// Gives the result of `merge` in linear time. A token sequence is the BPE encoding of its text if
/// and only if each adjacent pair is the encoding of its own text. So each window starts at a token
/// of the previous one, and the two encodings join exactly if both have that token.
void Bpe::merge_in_windows(std::vector<TokenId>& tokens, size_t first) const {
  const std::vector<TokenId> symbols(tokens.begin() + first, tokens.end());
  tokens.resize(first);
  std::vector<uint32_t> offsets;  // The index in `symbols` at which each output token starts.
  std::span<const TokenId> previous_input;
  std::vector<TokenId> window;
  std::vector<uint32_t> window_offsets;
  for (size_t end = 0, overlap_count = 2; end < symbols.size();) {
    const size_t kept_count = offsets.size() - std::min(overlap_count, offsets.size());
    const size_t begin = kept_count == 0 ? 0 : offsets[kept_count];
    // Advancing by at least the overlap amortises the cost of merging it again.
    const size_t window_end = std::min(end + std::max(kWindowSymbols, end - begin), symbols.size());
    const std::span input(symbols.begin() + begin, symbols.begin() + window_end);
    // In a run of one character, consecutive windows are equal.
    if (!std::ranges::equal(input, std::exchange(previous_input, input))) {
      window.assign_range(input);
      window_offsets.clear();
      merge(window, 0, &window_offsets);
    }
    if (kept_count > 0 && (window.size() == 1 || window[0] != tokens[first + kept_count] ||
                           begin + window_offsets[1] != offsets[kept_count + 1])) {
      overlap_count *= 2;
      continue;
    }
    tokens.resize(first + kept_count);
    tokens.insert(tokens.end(), window.begin(), window.end());
    offsets.resize(kept_count);
    for (const uint32_t offset : window_offsets) offsets.push_back(begin + offset);
    end = window_end;
    overlap_count = 2;
  }
}

/// Merges tokens[first...], always the pair of lowest rank and of those the leftmost. `offsets`, if
/// not null, receives the index from `first` of the symbol at which each merged token starts.
void Bpe::merge(std::vector<TokenId>& tokens, size_t first, std::vector<uint32_t>* offsets) const {
  /// A token in a linked list, with what merging it with the next would give.
  struct Symbol {
    TokenId token;
    TokenId joined;
    uint32_t rank;
    uint32_t previous;
    uint32_t next;
  };
  const auto count = static_cast<uint32_t>(tokens.size() - first);
  if (count < 2) return;
  std::vector<Symbol> symbols(count);
  for (uint32_t i = 0; i < count; ++i) {
    symbols[i] = {tokens[first + i], kNoToken, kNoRank, i - 1, i + 1};
  }

  // Rank and index. An entry is stale once its rank is no longer its symbol's.
  std::vector<uint64_t> storage;
  storage.reserve(2 * size_t{count});
  std::priority_queue queue(std::greater{}, std::move(storage));
  const auto update = [&](uint32_t index) {
    Symbol& symbol = symbols[index];
    symbol.rank = kNoRank;
    if (symbol.next == count) return;
    const Merge& merge = merges_[merge_index(symbol.token, symbols[symbol.next].token)];
    symbol.joined = merge.joined;
    symbol.rank = merge.rank;
    if (merge.rank != kNoRank) queue.push(uint64_t{merge.rank} << 32 | index);
  };
  for (uint32_t i = 0; i < count; ++i) update(i);

  while (!queue.empty()) {
    const uint32_t rank = queue.top() >> 32;
    const auto index = static_cast<uint32_t>(queue.top());
    queue.pop();
    Symbol& symbol = symbols[index];
    if (symbol.rank != rank) continue;
    symbols[symbol.next].rank = kNoRank;
    symbol.token = symbol.joined;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next < count) symbols[symbol.next].previous = index;
    update(index);
    if (index > 0) update(symbol.previous);
  }

  tokens.resize(first);
  for (uint32_t i = 0; i < count; i = symbols[i].next) {
    tokens.push_back(symbols[i].token);
    if (offsets) offsets->push_back(i);
  }
}

}  // namespace treadle::tokenizer
