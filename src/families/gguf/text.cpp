#include "families/gguf/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <unordered_set>

#include "base/error.h"

namespace treadle::families::gguf {
namespace {

using nlohmann::json;
using std::string_view;

/// The format's types of token.
constexpr double kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5;

/// What a byte-level vocabulary's `tokenizer.ggml.pre` stands for.
struct PreTokenizer {
  string_view name;
  string_view pattern;
  bool composes = false;     ///< Normalises to NFC.
  bool whole_words = false;  ///< A word that is a token is not merged from its bytes.
  bool adds_bos = false;     ///< Unless the file says otherwise.
  bool lone_digits = false;  ///< Each digit is split off first.
};

constexpr string_view kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr string_view kLlama3 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr string_view kQwen2 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                               R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr string_view kQwen35 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr string_view kO200k =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr string_view kTekken =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::array kPreTokenizers{
    PreTokenizer{.name = "deepseek-r1-qwen", .pattern = kQwen2, .composes = true},
    PreTokenizer{.name = "gpt-2", .pattern = kGpt2},
    PreTokenizer{.name = "gpt-4o", .pattern = kO200k, .whole_words = true},
    PreTokenizer{.name = "llama-bpe", .pattern = kLlama3, .whole_words = true, .adds_bos = true},
    PreTokenizer{.name = "llama3", .pattern = kLlama3, .whole_words = true, .adds_bos = true},
    PreTokenizer{.name = "qwen2", .pattern = kQwen2, .composes = true},
    PreTokenizer{.name = "qwen35", .pattern = kQwen35, .composes = true},
    PreTokenizer{.name = "smollm", .pattern = kGpt2, .lone_digits = true},
    PreTokenizer{.name = "tekken", .pattern = kTekken, .whole_words = true, .adds_bos = true},
};

constexpr std::array<string_view, 10> kEndSpellings{
    "</s>",       "<end_of_turn>", "<eos>",         "<turn|>",    "<|end_of_text|>",
    "<|eom_id|>", "<|eot_id|>",    "<|endoftext|>", "<|im_end|>", "<|tool_response>"};

/// Many of Gemma 3's files type these as ordinary tokens, or as a user's.
constexpr std::array<string_view, 2> kTurnMarks{"<start_of_turn>", "<end_of_turn>"};

std::string dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

/// Nearly every token needs no escape, and there are hundreds of thousands. Whether one is UTF-8 is
/// checked when the whole is parsed.
void append_string(string_view text, std::string& out) {
  if (std::ranges::any_of(text, [](uint8_t c) { return c < ' ' || c == '"' || c == '\\'; })) {
    out += dump(text);
  } else {
    out.append(1, '"').append(text).append(1, '"');
  }
}

/// Replaces the comma that ends a list, if it has items, with its bracket.
void close(char bracket, std::string& out) {
  if (out.ends_with(',')) out.pop_back();
  out += bracket;
}

class Vocabulary {
 public:
  explicit Vocabulary(const Gguf& file)
      : file_(file),
        model_(file.metadata().text("tokenizer.ggml.model")),
        tokens_(file.strings("tokenizer.ggml.tokens")),
        types_(file.numbers("tokenizer.ggml.token_type")) {
    if (model_ != "gpt2" && model_ != "llama" && model_ != "gemma4") {
      file.metadata().refuse("tokenizer.ggml.model", "gpt2, llama or gemma4");
    }
    if (tokens_.empty() || types_.size() != tokens_.size()) {
      fail("{}: expected tokens and a type for each, found {} and {}", file.name(), tokens_.size(),
           types_.size());
    }
  }

  std::optional<int> id(string_view role) const {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    if (!file_.metadata().has(key)) return std::nullopt;
    return file_.metadata().integer(key, {0, static_cast<int>(tokens_.size()) - 1});
  }

  std::string spelling(string_view role) const {
    const std::optional<int> token = id(role);
    return std::string(token ? tokens_[*token] : "");
  }

  /// Gemma 4's files mark its tool and channel tokens as a user's, so that llama.cpp prints them.
  bool is_special(size_t token) const {
    return types_[token] == kControl || types_[token] == kUnknown ||
           (types_[token] == kUserDefined && model_ == "gemma4") ||
           std::ranges::count(kTurnMarks, tokens_[token]) > 0;
  }

  std::vector<int64_t> end_tokens() const {
    std::vector<int64_t> ends;
    for (const char* role : {"eos", "eot", "eom"}) {
      if (const std::optional<int> token = id(role)) ends.push_back(*token);
    }
    for (int token = 0; token < std::ssize(tokens_); ++token) {
      if (is_special(token) && std::ranges::count(kEndSpellings, tokens_[token]) > 0) {
        ends.push_back(token);
      }
    }
    return ends;
  }

  std::string tokenizer_json() const {
    json root = model_ == "gpt2" ? byte_level() : sentence_pieces();
    std::string model = dump(root["model"]);
    root.erase("model");
    std::string out = dump(root);
    out.back() = model.back() = ',';
    out += R"("model":)" + model + R"("vocab":{)";
    for (size_t token = 0; token < tokens_.size(); ++token) {
      if (types_[token] == kUnused) continue;
      append_string(tokens_[token], out);
      fmt::format_to(std::back_inserter(out), ":{},", token);
    }
    close('}', out);
    out += R"(,"merges":[)";
    model_ == "llama" ? append_scored_merges(out) : append_listed_merges(out);
    close(']', out);
    out += R"(},"added_tokens":[)";
    for (size_t token = 0; token < tokens_.size(); ++token) {
      if (tokens_[token].empty() || !(is_special(token) || types_[token] == kUserDefined)) continue;
      fmt::format_to(std::back_inserter(out), R"({{"id":{},"special":{},"content":)", token,
                     is_special(token));
      append_string(tokens_[token], out);
      out += "},";
    }
    close(']', out);
    return out + "}";
  }

 private:
  json post_processor(bool adds_bos) const {
    const std::optional<int> bos = id("bos");
    if (!bos || !file_.metadata().flag("tokenizer.ggml.add_bos_token", adds_bos)) return nullptr;
    json processor = json::parse(R"({"type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "bos"}}, {"Sequence": {"id": "A"}}]})");
    processor["special_tokens"]["bos"]["ids"].push_back(*bos);
    return processor;
  }

  json byte_level() const {
    const std::string name = file_.metadata().text("tokenizer.ggml.pre");
    const auto pre = std::ranges::find(kPreTokenizers, name, &PreTokenizer::name);
    if (pre == kPreTokenizers.end()) {
      const auto names = kPreTokenizers | std::views::transform(&PreTokenizer::name);
      file_.metadata().refuse("tokenizer.ggml.pre",
                              fmt::format("one of {}", fmt::join(names, ", ")));
    }
    json root = json::parse(R"({"decoder": {"type": "ByteLevel"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Digits", "individual_digits": true}, {"type": "Split", "behavior": "Isolated"},
            {"type": "ByteLevel", "use_regex": false}]}})");
    json& stages = root["pre_tokenizer"]["pretokenizers"];
    stages[1]["pattern"]["Regex"] = pre->pattern;
    if (!pre->lone_digits) stages.erase(0);
    if (pre->composes) root["normalizer"]["type"] = "NFC";
    root["post_processor"] = post_processor(pre->adds_bos);
    root["model"]["ignore_merges"] = pre->whole_words;
    return root;
  }

  json sentence_pieces() const {
    json root = json::parse(R"({"model": {"byte_fallback": true, "fuse_unk": true},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": false},
        "decoder": {"type": "Sequence", "decoders": [{}, {"type": "ByteFallback"}]}})");
    const bool prefix = file_.metadata().flag("tokenizer.ggml.add_space_prefix", model_ == "llama");
    root["pre_tokenizer"]["prepend_scheme"] = prefix ? "first" : "never";
    root["decoder"]["decoders"][0] = root["pre_tokenizer"];
    root["post_processor"] = post_processor(true);
    if (id("unknown")) root["model"]["unk_token"] = spelling("unknown");
    return root;
  }

  void append_listed_merges(std::string& out) const {
    for (const string_view merge : file_.strings("tokenizer.ggml.merges")) {
      append_string(merge, out);
      out += ',';
    }
  }

  /// SentencePiece joins the two neighbours that make the token of the highest score.
  void append_scored_merges(std::string& out) const {
    constexpr size_t kMaxPieceBytes = 256, kMaxBytes = size_t{256} << 20;
    const std::vector<double> scores = file_.numbers("tokenizer.ggml.scores");
    if (scores.size() != tokens_.size() ||
        std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) {
      fail("{}: tokenizer.ggml.scores: expected a number for each token", file_.name());
    }
    std::unordered_set<string_view> pieces(tokens_.size());
    std::vector<size_t> ranked;
    for (size_t token = 0; token < tokens_.size(); ++token) {
      if (types_[token] == kNormal && pieces.insert(tokens_[token]).second) {
        ranked.push_back(token);
      }
    }
    std::ranges::stable_sort(ranked, std::greater(), [&](size_t token) { return scores[token]; });
    for (const size_t token : ranked) {
      const string_view piece = tokens_[token];
      if (piece.size() > kMaxPieceBytes || out.size() > kMaxBytes) {
        fail("{}: expected tokens of at most {} bytes, and merges of at most {} in all",
             file_.name(), kMaxPieceBytes, kMaxBytes);
      }
      for (size_t cut = 1; cut < piece.size(); ++cut) {
        if (!pieces.contains(piece.substr(0, cut)) || !pieces.contains(piece.substr(cut))) continue;
        append_string(piece.substr(0, cut), out += '[');
        append_string(piece.substr(cut), out += ',');
        out += "],";
      }
    }
  }

  const Gguf& file_;
  std::string model_;
  std::vector<string_view> tokens_;
  std::vector<double> types_;
};

}  // namespace

EmbeddedText text_of(const Gguf& file) {
  const Vocabulary vocabulary(file);
  return {vocabulary.tokenizer_json(), file.metadata().text("tokenizer.chat_template", ""),
          vocabulary.spelling("bos"), vocabulary.spelling("eos")};
}

std::vector<int64_t> end_tokens_of(const Gguf& file) { return Vocabulary(file).end_tokens(); }

}  // namespace treadle::families::gguf
