#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <random>

#include "base/error.h"
#include "chat/folder.h"
#include "text/grammar.h"

namespace treadle::test {

/// Token N < 256 is byte N. Then come tokens that cross the joints of a grammar, as real ones do,
/// and the markers of every reply format.
inline const Tokenizer& vocabulary() {
  static const Tokenizer tokenizer = [] {
    std::vector<std::string> entries(256);
    for (int i = 0; i < 256; ++i) entries[i] = fmt::format(R"("<0x{0:02X}>": {0})", i);
    for (const char* word : {R"({\")",
                             R"(\":)",
                             R"(\":\")",
                             R"(\",)",
                             R"(\"})",
                             R"(\", \")",
                             R"(\"\")",
                             R"( \")",
                             R"(a\")",
                             R"(ab\",)",
                             R"(\"ab)",
                             R"(\\n)",
                             R"(\\\")",
                             R"(a\\)",
                             R"(,\n)",
                             R"(\n\n)",
                             R"(\n  )",
                             "  ",
                             " t",
                             "true",
                             " null",
                             "ab",
                             "abc",
                             "abcdefgh",
                             "abcdefghijklmnop",
                             "é",
                             "日本",
                             "12",
                             "007",
                             ".5",
                             "-1",
                             "[]",
                             "}]",
                             "]}",
                             "a-",
                             "a1",
                             "name",
                             "analysis",
                             R"(\n</)",
                             "parameter>",
                             R"(\n</parameter>)",
                             R"(>\n)"}) {
      entries.push_back(fmt::format(R"("{}": {})", word, entries.size()));
    }
    std::vector<std::string> added;
    for (const std::string_view name :
         {"<|return|>",   "<|call|>",     "<|start|>",      "<|channel|>", "<|constrain|>",
          "<|message|>",  "<|end|>",      "<|python_tag|>", "<|pad|>",     "<think>",
          "</think>",     "<tool_call>",  "</tool_call>",   "[THINK]",     "[/THINK]",
          "[TOOL_CALLS]", "[CALL_ID]",    "[ARGS]",         "<|channel>",  "<channel|>",
          "<|tool_call>", "<tool_call|>", R"(<|\"|>)"}) {
      added.push_back(fmt::format(R"({{"id": {}, "content": "{}", "special": {}}})",
                                  entries.size() + added.size(), name,
                                  name[1] == '|' || name[0] == '['));
    }
    const Folder folder{
        {"tokenizer.json",
         fmt::format(R"({{"added_tokens": [{}], "decoder": {{"type": "ByteFallback"}}, "model":
                     {{"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {{{}}}}}}})",
                     fmt::join(added, ","), fmt::join(entries, ","))}};
    return Tokenizer::load(folder.path / "tokenizer.json");
  }();
  return tokenizer;
}

inline TokenId end_token() { return *vocabulary().find_added("<|return|>"); }

/// One reply under a grammar.
class Walk {
 public:
  explicit Walk(const Grammar& grammar, std::span<const TokenId> prompt = {})
      : mask_(grammar.start(prompt)) {}

  /// What may follow the tokens so far and then the drafts, which must be allowed.
  std::vector<TokenId> allowed(std::span<const TokenId> drafts = {}) {
    const size_t words = vocabulary().size() / 32 + 2;
    std::vector<uint32_t> masks(words * (1 + drafts.size()));
    mask_->allow(tokens, drafts, masks);
    std::vector<TokenId> allowed;
    for (size_t t = 0; t < 32 * words; ++t) {
      if ((masks[drafts.size() * words + t / 32] >> t % 32 & 1) != 0) allowed.push_back(t);
    }
    return allowed;
  }

  /// Whether the text can be the whole reply.
  bool accepts(std::string_view text) {
    std::vector<TokenId> wanted = vocabulary().encode(text);
    wanted.push_back(end_token());
    return std::ranges::all_of(wanted, [&](TokenId token) {
      const bool is_allowed = std::ranges::binary_search(allowed(), token);
      tokens.push_back(token);
      return is_allowed;
    });
  }

  /// Takes an allowed token at random, and favours those that close things. Returns false at the
  /// end.
  bool step(std::mt19937& random) {
    const std::vector<TokenId> options = allowed();
    if (options.empty()) fail("a dead end after {}", text());
    std::vector<double> weights;
    for (const TokenId token : options) {
      const bool closes = vocabulary().bytes(token).find_first_of("\"]}<") != std::string::npos;
      weights.push_back(closes ? 3 : token >= 256 ? 3 : token >= 128 ? 0.1 : 1);
    }
    tokens.push_back(options[std::discrete_distribution(weights.begin(), weights.end())(random)]);
    return tokens.back() != end_token();
  }

  /// Walks to the end, unless that takes too long.
  bool finish(std::mt19937& random) {
    while (step(random)) {
      if (tokens.size() > 1000) return false;
    }
    return true;
  }

  std::string text() const {
    std::string text;
    for (const TokenId token : tokens)
      text += token == end_token() ? "" : vocabulary().bytes(token);
    return text;
  }

  std::vector<TokenId> tokens;

 private:
  std::shared_ptr<TokenMask> mask_;
};

}  // namespace treadle::test
