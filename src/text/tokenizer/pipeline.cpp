#include "text/tokenizer/pipeline.h"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <charconv>
#include <optional>
#include <set>

#include "base/error.h"
#include "text/tags.h"
#include "text/tokenizer/unicode.h"

namespace treadle::tokenizer {
namespace {

using Json = simdjson::dom::element;
using simdjson::dom::array;
using simdjson::dom::object;
using std::string_view;

constexpr int64_t kMaxTokens = 1 << 22;
constexpr size_t kMaxStages = 64;
constexpr string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

template <class T>
T as(Json value, string_view name) {
  T result{};
  if (value.get(result) != simdjson::SUCCESS) {
    fail("\"{}\" has the wrong type: {:.40}", name, simdjson::minify(value));
  }
  return result;
}

/// Null means absent.
template <class T>
std::optional<T> optional_field(Json parent, string_view name) {
  Json value;
  if (parent[name].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  return as<T>(value, name);
}

template <class T>
T field(Json parent, string_view name) {
  const auto value = optional_field<T>(parent, name);
  if (!value) fail("the field \"{}\" is missing", name);
  return *value;
}

bool flag(Json parent, string_view name, bool otherwise = false) {
  return optional_field<bool>(parent, name).value_or(otherwise);
}

TokenId token_id(Json value) {
  const auto id = as<int64_t>(value, "id");
  if (id < 0 || id >= kMaxTokens) fail("the id {} is not between 0 and {}", id, kMaxTokens - 1);
  return static_cast<TokenId>(id);
}

string_view type_of(Json component) { return field<string_view>(component, "type"); }

/// A component's stages: none if it is absent, itself, or those that a Sequence lists in `members`.
std::vector<Json> stages_of(std::optional<Json> component, string_view members) {
  if (!component) return {};
  if (type_of(*component) != "Sequence") return {*component};
  std::vector<Json> stages;
  for (const Json member : field<array>(*component, members)) {
    for (const Json stage : stages_of(member, members)) stages.push_back(stage);
    if (stages.size() > kMaxStages) fail("there are more than {} {}", kMaxStages, members);
  }
  return stages;
}

Regex read_pattern(Json stage) {
  const auto pattern = field<Json>(stage, "pattern");
  if (const auto text = optional_field<string_view>(pattern, "String")) {
    return Regex::literal(*text);
  }
  return Regex(field<string_view>(pattern, "Regex"));
}

std::string text_field(Json parent, string_view name) {
  return std::string(field<string_view>(parent, name));
}

Normalizer read_normalizer(Json stage) {
  const string_view type = type_of(stage);
  if (type == "NFC") return unicode_normalizer(NormalForm::nfc);
  if (type == "NFD") return unicode_normalizer(NormalForm::nfd);
  if (type == "NFKC") return unicode_normalizer(NormalForm::nfkc);
  if (type == "NFKD") return unicode_normalizer(NormalForm::nfkd);
  if (type == "Prepend") return prepend_normalizer(text_field(stage, "prepend"));
  if (type == "Replace")
    return replace_normalizer(read_pattern(stage), text_field(stage, "content"));
  fail("the normalizer {:?} is not supported", type);
}

Split::Behavior read_behavior(Json split) {
  const auto behavior = field<string_view>(split, "behavior");
  if (behavior == "Isolated") return Split::Behavior::isolated;
  if (behavior == "Removed") return Split::Behavior::removed;
  if (behavior == "MergedWithPrevious") return Split::Behavior::merged_with_previous;
  if (behavior == "MergedWithNext") return Split::Behavior::merged_with_next;
  fail("the Split behavior {:?} is not supported", behavior);
}

MarkSpaces::Prepend read_prepend(Json metaspace) {
  const auto scheme = optional_field<string_view>(metaspace, "prepend_scheme").value_or("always");
  if (scheme == "never" || !flag(metaspace, "add_prefix_space", true)) {
    return MarkSpaces::Prepend::never;
  }
  if (scheme == "first") return MarkSpaces::Prepend::first;
  if (scheme == "always") return MarkSpaces::Prepend::always;
  fail("the prepend_scheme {:?} is not supported", scheme);
}

/// Returns whether the words it gives are bytes, as after ByteLevel, or characters.
bool read_pre_tokenizer(Json root, PreTokenizer& pre_tokenizer) {
  auto& stages = pre_tokenizer.stages;
  bool byte_level = false;
  for (const Json stage : stages_of(optional_field<Json>(root, "pre_tokenizer"), "pretokenizers")) {
    const string_view type = type_of(stage);
    if (byte_level) fail("the pre-tokenizer {:?} is not supported after ByteLevel", type);
    if (type == "Split") {
      stages.emplace_back(Split{read_pattern(stage), read_behavior(stage), flag(stage, "invert")});
    } else if (type == "Digits") {
      stages.emplace_back(Split{Regex(flag(stage, "individual_digits") ? "\\p{N}" : "\\p{N}+")});
    } else if (type == "ByteLevel") {
      byte_level = true;
      if (flag(stage, "add_prefix_space")) {
        stages.emplace_back(MarkSpaces{" ", MarkSpaces::Prepend::always});
      }
      if (flag(stage, "use_regex", true)) stages.emplace_back(Split{Regex(kGpt2Pattern)});
    } else if (type == "Metaspace") {
      const std::string space = text_field(stage, "replacement");
      stages.emplace_back(MarkSpaces{space, read_prepend(stage)});
      if (flag(stage, "split", true)) {
        stages.emplace_back(Split{Regex::literal(space), Split::Behavior::merged_with_next});
      }
    } else {
      fail("the pre-tokenizer {:?} is not supported", type);
    }
  }
  return byte_level;
}

/// Byte-level files write a visible Latin-1 byte as itself, and the others as U+0100 onwards.
constexpr auto kByteOfCode = [] {
  std::array<int, 0x144> bytes{};
  bytes.fill(-1);
  for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[visible ? byte : spare++] = byte;
  }
  return bytes;
}();

/// Appends the bytes that a byte-level token spells. Returns false if it is not such a token.
bool append_bytes(string_view spelling, std::string& bytes) {
  while (!spelling.empty()) {
    const auto [code, length] = first_character(spelling);
    if (code >= std::ssize(kByteOfCode) || kByteOfCode[code] < 0) return false;
    bytes += static_cast<char>(kByteOfCode[code]);
    spelling.remove_prefix(length);
  }
  return true;
}

/// The part of a decoder that works on each token alone.
struct Decoder {
  std::string operator()(string_view spelling) const {
    std::string bytes;
    if (byte_level) return append_bytes(spelling, bytes) ? bytes : std::string(spelling);
    if (byte_fallback && spelling.size() == 6 && spelling.starts_with("<0x") &&
        spelling[5] == '>') {
      uint8_t byte = 0;
      const char* end = &spelling[5];
      if (std::from_chars(&spelling[3], end, byte, 16).ptr == end) return {static_cast<char>(byte)};
    }
    MarkedText marked{std::string(spelling)};
    for (const Normalizer& replace : replacements) replace(marked);
    return std::move(marked.text);
  }

  bool byte_level = false;
  bool byte_fallback = false;
  std::vector<Normalizer> replacements;
};

Decoder read_decoder(Json root, DecodeRules& rules) {
  Decoder decoder;
  bool fused = false;
  for (const Json stage : stages_of(field<Json>(root, "decoder"), "decoders")) {
    const string_view type = type_of(stage);
    if (type == "ByteLevel") {
      decoder.byte_level = true;
    } else if (type == "ByteFallback") {
      decoder.byte_fallback = rules.replace_each_byte = true;
    } else if (type == "Replace" && !fused) {
      decoder.replacements.push_back(read_normalizer(stage));
    } else if (type == "Metaspace") {
      const Regex space = Regex::literal(field<string_view>(stage, "replacement"));
      decoder.replacements.push_back(replace_normalizer(space, " "));
      rules.drop_leading_space = read_prepend(stage) != MarkSpaces::Prepend::never;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && field<string_view>(stage, "content") == " " &&
               field<uint64_t>(stage, "start") <= 1 && field<uint64_t>(stage, "stop") == 0) {
      rules.drop_leading_space = field<uint64_t>(stage, "start") == 1;
    } else {
      fail("the decoder {:.200} is not supported", simdjson::minify(stage));
    }
  }
  return decoder;
}

void check_model(Json model) {
  // The oldest files give no type.
  const auto type = optional_field<string_view>(model, "type").value_or("BPE");
  if (type != "BPE") fail("the model {:?} is not supported, only BPE", type);
  for (const string_view name : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!optional_field<string_view>(model, name).value_or("").empty()) {
      fail("BPE with \"{}\" is not supported", name);
    }
  }
  if (optional_field<double>(model, "dropout").value_or(0) != 0) {
    fail("BPE with \"dropout\" is not supported");
  }
}

/// Merges are "left right" or ["left", "right"].
std::pair<string_view, string_view> halves_of(Json merge) {
  if (merge.is_array()) {
    const auto pair = as<array>(merge, "merges");
    if (pair.size() != 2) fail("the merge {:.80} is not a pair", simdjson::minify(merge));
    return {as<string_view>(*pair.begin(), "merges"), as<string_view>(*++pair.begin(), "merges")};
  }
  const auto text = as<string_view>(merge, "merges");
  const size_t space = text.find(' ');
  if (space == text.npos) fail("the merge {:.80} is not a pair", simdjson::minify(merge));
  return {text.substr(0, space), text.substr(space + 1)};
}

/// SentencePiece files merge a whole text as one word. Cutting it first before each space mark that
/// no token can run into gives the same tokens several times sooner. Gemma has one that does:
/// ">▁</".
void split_at_spaces(const TokenStrings& vocabulary, PreTokenizer& pre_tokenizer) {
  constexpr size_t kMostCrossings = 16;
  const Regex crossing("[^▁]▁");
  std::set<int32_t> before{U'▁'};
  bool has_space = false;
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    const string_view text = vocabulary[token];
    for (size_t done = 0; const auto match = crossing.find(text, done); done = match->end) {
      before.insert(first_character(text.substr(match->begin)).code);
      // A byte's token is not spelled like the text that it stands for.
      if (before.size() > kMostCrossings || text.find("<0x") != text.npos) return;
    }
    has_space |= text == "▁";
  }
  if (!has_space) return;
  const Regex start(fmt::format("(?<![\\x{{{:x}}}])▁+", fmt::join(before, "}\\x{")));
  pre_tokenizer.stages.emplace_back(Split{start, Split::Behavior::merged_with_next});
}

void read_model(Json model, bool byte_level, const Decoder& decoder, Pipeline& pipeline) {
  // The tables hold a byte-level vocabulary as the bytes it spells, so encoding maps nothing.
  std::string key;
  const auto append_key = [&](string_view spelling) {
    if (byte_level) return append_bytes(spelling, key);
    key += spelling;
    return true;
  };

  BpeOptions options{.byte_level = byte_level,
                     .byte_fallback = flag(model, "byte_fallback"),
                     .ignore_merges = flag(model, "ignore_merges"),
                     .fuse_unknown = flag(model, "fuse_unk")};
  const auto unknown = optional_field<string_view>(model, "unk_token");
  TokenStrings vocabulary;
  for (const auto [spelling, id] : field<object>(model, "vocab")) {
    const TokenId token = token_id(id);
    key.clear();
    if (append_key(spelling)) vocabulary.set(token, key);
    if (spelling == unknown) options.unknown = token;
    pipeline.decoded.set(token, decoder(spelling));
  }

  if (!byte_level && !options.ignore_merges) split_at_spaces(vocabulary, pipeline.pre_tokenizer);

  const auto merges = field<array>(model, "merges");
  if (merges.size() > kMaxTokens) fail("there are more than {} merges", kMaxTokens);
  pipeline.bpe = Bpe(std::move(vocabulary), merges.size(), options);
  for (const Json merge : merges) {
    const auto [left, right] = halves_of(merge);
    key.clear();
    if (!append_key(left)) continue;  // No text can reach this merge.
    const size_t left_length = key.size();
    if (append_key(right) && !pipeline.bpe.add_merge(key, left_length)) {
      fail("the merge {:.80} needs a token that is not in the vocabulary", simdjson::minify(merge));
    }
  }
}

/// Some vocabularies, DeepSeek's among them, do not mark their role tokens as special.
bool looks_like_control(string_view content) {
  return (content.starts_with("<|") && content.ends_with("|>")) ||
         (content.starts_with("<｜") && content.ends_with("｜>"));
}

void read_added_token(Json added, const Decoder& decoder, Pipeline& pipeline) {
  const auto content = field<string_view>(added, "content");
  const bool special = flag(added, "special");
  const AddedToken token{.id = token_id(field<Json>(added, "id")),
                         .control = special || looks_like_control(content),
                         .is_chat_tag = contains_chat_tag(content),
                         .single_word = flag(added, "single_word"),
                         .lstrip = flag(added, "lstrip"),
                         .rstrip = flag(added, "rstrip")};
  MarkedText pattern{std::string(content)};
  if (flag(added, "normalized")) {
    for (const Normalizer& normalizer : pipeline.normalizers) normalizer(pattern);
    pipeline.normalized_tokens.add(pattern.text, token);
  } else {
    pipeline.raw_tokens.add(pattern.text, token);
  }
  pipeline.added.emplace(content, token.id);
  if (special) pipeline.special.insert(token.id);
  if (token.control) pipeline.control.insert(token.id);
  // An added token is text, not the spelling of bytes, unless it is that of the token it replaces.
  const std::string decoded = decoder(pattern.text);
  if (pipeline.decoded[token.id] != decoded) {
    pipeline.decoded.set(token.id, decoder.byte_level ? pattern.text : decoded);
  }
}

void read_post_processor(Json stage, Pipeline& pipeline) {
  const string_view type = type_of(stage);
  if (type == "ByteLevel") return;  // It only adjusts offsets.
  if (type != "TemplateProcessing") fail("the post-processor {:?} is not supported", type);
  std::vector<TokenId> prefix;
  std::vector<TokenId>* side = &prefix;
  for (const Json piece : field<array>(stage, "single")) {
    const auto special = optional_field<Json>(piece, "SpecialToken");
    if (!special) {
      side = &pipeline.suffix;
      continue;
    }
    const auto name = field<string_view>(*special, "id");
    for (const Json id :
         field<array>(field<Json>(field<Json>(stage, "special_tokens"), name), "ids")) {
      side->push_back(token_id(id));
    }
  }
  pipeline.prefix.insert(pipeline.prefix.begin(), prefix.begin(), prefix.end());
}

Pipeline read_root(Json root) {
  Pipeline pipeline;
  const auto model = field<Json>(root, "model");
  check_model(model);
  for (const Json stage : stages_of(optional_field<Json>(root, "normalizer"), "normalizers")) {
    pipeline.normalizers.push_back(read_normalizer(stage));
  }
  const bool byte_level = read_pre_tokenizer(root, pipeline.pre_tokenizer);
  for (const Json stage : stages_of(optional_field<Json>(root, "post_processor"), "processors")) {
    read_post_processor(stage, pipeline);
  }
  const Decoder decoder = read_decoder(root, pipeline.decode_rules);
  read_model(model, byte_level, decoder, pipeline);
  if (const auto added_tokens = optional_field<array>(root, "added_tokens")) {
    for (const Json added : *added_tokens) read_added_token(added, decoder, pipeline);
  }
  for (const auto& side : {pipeline.prefix, pipeline.suffix}) {
    for (const TokenId token : side) {
      if (token >= pipeline.decoded.size()) fail("the post-processor's token {} is unknown", token);
    }
  }
  return pipeline;
}

}  // namespace

Pipeline parse_pipeline(string_view json) {
  simdjson::dom::parser parser;
  Json root;
  if (const auto error = parser.parse(json.data(), json.size()).get(root)) {
    fail("this is not valid JSON ({})", simdjson::error_message(error));
  }
  return read_root(root);
}

Pipeline read_pipeline(const std::filesystem::path& tokenizer_json) {
  constexpr uintmax_t kMaxFileBytes = uintmax_t{256} << 20;
  try {
    std::error_code unreadable;
    const uintmax_t size = std::filesystem::file_size(tokenizer_json, unreadable);
    if (unreadable) fail("{}", unreadable.message());
    if (size > kMaxFileBytes) fail("it has {} bytes, over the limit of {}", size, kMaxFileBytes);
    const simdjson::padded_string text = simdjson::padded_string::load(tokenizer_json.native());
    if (string_view(text).starts_with("version https://git-lfs")) {
      fail("this is a Git LFS pointer; run `git lfs pull` to fetch the file");
    }
    return parse_pipeline(text);
  } catch (const Error& error) {
    fail("{}: {}", tokenizer_json.string(), error.what());
  } catch (const simdjson::simdjson_error& error) {
    fail("{}: {}", tokenizer_json.string(), error.what());
  }
}

}  // namespace treadle::tokenizer
