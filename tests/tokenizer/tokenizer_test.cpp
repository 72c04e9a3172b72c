#include "text/tokenizer.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <random>

#include "text/detokenizer.h"
#include "text/tags.h"

namespace treadle {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

enum : TokenId { kA = 256, kB, kAb, kSpace, kSpaceAb, kEnd, kThink, kRole, kNormal };

/// The parts of a small SentencePiece-style file, in which token N < 256 is byte N.
struct Parts {
  std::string normalizer = R"({"type": "Sequence", "normalizers": [{"type": "NFC"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";
  std::string pre_tokenizer = "null";
  std::string model = R"("type": "BPE")";
  std::string merges = R"("a b", ["▁", "ab"])";
  std::string last_id = "260";
};

std::string json_of(const Parts& parts) {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += fmt::format(R"("<0x{0:02X}>": {0}, )", byte);
  return fmt::format(R"({{"normalizer": {}, "pre_tokenizer": {},
      "added_tokens": [{{"id": 261, "content": "<end>", "special": true}},
        {{"id": 262, "content": "<think>"}}, {{"id": 263, "content": "<|role|>"}},
        {{"id": 264, "content": "<n>", "special": true, "normalized": true}}],
      "decoder": {{"type": "Sequence", "decoders": [{{"type": "ByteFallback"}},
        {{"type": "Metaspace", "replacement": "▁"}}]}},
      "model": {{{}, "byte_fallback": true, "merges": [{}],
        "vocab": {{{}"a": 256, "b": 257, "ab": 258, "▁": 259, "▁ab": {}}}}}}})",
                     parts.normalizer, parts.pre_tokenizer, parts.model, parts.merges, bytes,
                     parts.last_id);
}

Tokenizer load(const std::string& json = json_of({})) {
  struct File {
    ~File() { std::filesystem::remove(path); }
    std::filesystem::path path = fmt::format("{}{}-tokenizer.json", testing::TempDir(), getpid());
  } file;
  std::ofstream(file.path) << json;
  return Tokenizer::load(file.path);
}

/// Encodes `marked`, in which square brackets enclose the plain ranges.
std::vector<TokenId> encode_marked(std::string_view marked) {
  std::string text;
  std::vector<TextRange> plain;
  for (const char byte : marked) {
    if (byte == '[') {
      plain.push_back({text.size(), 0});
    } else if (byte == ']') {
      plain.back().end = text.size();
    } else {
      text += byte;
    }
  }
  return load().encode(text, {.plain = plain});
}

TEST(Tokenizer, DescribesItsTokens) {
  const Tokenizer tokenizer = load();
  EXPECT_EQ(tokenizer.size(), kNormal + 1);
  EXPECT_EQ(tokenizer.bytes(kSpaceAb), " ab");
  EXPECT_EQ(tokenizer.bytes(0xff), "\xff");
  EXPECT_EQ(tokenizer.bytes(-1), "");
  EXPECT_EQ(tokenizer.bytes(tokenizer.size()), "");
  EXPECT_TRUE(tokenizer.is_special(kEnd));
  EXPECT_FALSE(tokenizer.is_special(kThink));
  EXPECT_EQ(tokenizer.find_added("<think>"), kThink);
  EXPECT_EQ(tokenizer.find_added("ab"), std::nullopt);
}

TEST(Tokenizer, ALiteralRangeHasNoChatTags) {
  const Tokenizer tokenizer = load();
  const auto count_tags = [&](std::vector<TextRange> ranges) {
    return std::ranges::count(tokenizer.encode("<think><think>", {.plain = ranges}), kThink);
  };
  EXPECT_EQ(count_tags({{0, 14}}), 2);
  EXPECT_EQ(count_tags({{0, 14, true}}), 0);
  EXPECT_EQ(count_tags({{0, 7}, {7, 14, true}}), 1);
  EXPECT_EQ(count_tags({{0, 6}, {6, 8, true}}), 0);
  EXPECT_TRUE(tokenizer.is_control(kRole));
  EXPECT_FALSE(tokenizer.is_control(kThink));
}

TEST(ChatTags, ExcludeWhiteSpaceAndHtml) {
  for (const char* text : {"<think>", "</tool_response>\n", "[TOOL_CALLS]", "a<<channel|>"}) {
    EXPECT_TRUE(contains_chat_tag(text)) << text;
  }
  for (const char* text : {"\n\n", "word", "<table>", "</td>", "<=>", "[]", "<think"}) {
    EXPECT_FALSE(contains_chat_tag(text)) << text;
  }
}

TEST(Tokenizer, ALimitRefusesJustTheTextsThatPassIt) {
  const std::vector<std::string> pieces = {"ab", "a", "b", "e\u0301", "x", " ", "<think>"};
  const Tokenizer plain = load();
  const Tokenizer shrinking = load(
      json_of({.normalizer = R"({"type": "Replace", "pattern": {"String": "x"}, "content": ""})"}));
  std::mt19937 random(1);
  for (size_t round = 0; round < 70; ++round) {
    std::string text;
    for (int i = 0; i < 2000; ++i) text += pieces[random() % (1 + round % pieces.size())];
    for (const Tokenizer* tokenizer : {&plain, &shrinking}) {
      const std::vector<TokenId> tokens = tokenizer->encode(text);
      EXPECT_EQ(tokenizer->encode(text, {.limit = tokens.size()}), tokens);
      EXPECT_THROW(tokenizer->encode(text, {.limit = tokens.size() - 1}), TooManyTokens);
    }
  }
  EXPECT_THAT(shrinking.encode(std::string(100000, 'x') + "ab", {.limit = 1}), ElementsAre(kAb));
}

TEST(Tokenizer, StopsAtTheLimit) {
  const Tokenizer tokenizer = load();
  for (const std::string_view piece : {"ab", " ab", "<think>", "<n>"}) {
    std::string text;
    for (int i = 0; i < 10000; ++i) text += piece;
    EXPECT_THAT([&] { tokenizer.encode(text, {.limit = 100}); },
                ThrowsMessage<TooManyTokens>(HasSubstr("at least 101 tokens")));
  }
}

TEST(Tokenizer, ReadsAFileWithAByteOrderMark) {
  EXPECT_THAT(load("\xef\xbb\xbf" + json_of({})).encode("ab ab"), ElementsAre(kAb, kSpaceAb));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  EXPECT_THAT([] { load().encode("é\xed\xa0\x80"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("UTF-8 at byte 2")));
}

TEST(Tokenizer, EncodesFromManyThreads) {
  const Tokenizer tokenizer = load();
  std::string text;
  std::vector<TokenId> expected;
  for (int i = 0; i < 5000; ++i) {
    text += " ab<end>";
    expected.insert(expected.end(), {kSpaceAb, kEnd});
  }
  std::vector<std::future<std::vector<TokenId>>> results(4);
  for (auto& result : results) {
    result = std::async(std::launch::async, [&] { return tokenizer.encode(text); });
  }
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

TEST(PlainText, NeverBecomesAControlToken) {
  EXPECT_THAT(encode_marked("<end>[<end>]<end>"), ElementsAre(kEnd, '<', 'e', 'n', 'd', '>', kEnd));
  EXPECT_THAT(encode_marked("[<]end>"), ElementsAre('<', 'e', 'n', 'd', '>'));
  EXPECT_THAT(encode_marked("<end[>]"), ElementsAre('<', 'e', 'n', 'd', '>'));
  EXPECT_THAT(encode_marked("<|role|>[<|role|>]"),
              ElementsAre(kRole, '<', '|', 'r', 'o', 'l', 'e', '|', '>'));
}

TEST(PlainText, IsOtherwiseEncodedLikeAnyText) {
  EXPECT_THAT(encode_marked("a[b<think>]<e[]nd>"), ElementsAre(kAb, kThink, kEnd));
}

TEST(PlainText, IsFollowedThroughNormalizersThatChangeItsLength) {
  EXPECT_THAT(encode_marked("<end>  <n>[ e\u0301<n>]<n>[ ]<n>"),
              ElementsAre(kEnd, kSpace, kSpace, kNormal, kSpace, 0xc3, 0xa9, '<', 'n', '>', kNormal,
                          kSpace, kNormal));
  EXPECT_THAT(encode_marked("<n>[\u212b]"), ElementsAre(kNormal, 0xc3, 0x85));
}

TEST(Detokenizer, HoldsBackAnUnfinishedCharacter) {
  const Tokenizer tokenizer = load();
  Detokenizer detokenizer(tokenizer);
  EXPECT_EQ(detokenizer.push(0xe2), "");
  EXPECT_EQ(detokenizer.push(0x82), "");
  EXPECT_EQ(detokenizer.push(0xac), "€");
  EXPECT_EQ(detokenizer.push(0xe2), "");
  EXPECT_EQ(detokenizer.push(kA), "\uFFFDa");
  EXPECT_EQ(detokenizer.push(0xff), "\uFFFD");
  EXPECT_EQ(detokenizer.push(0xf0), "");
  EXPECT_EQ(detokenizer.push(0x9f), "");
  EXPECT_EQ(detokenizer.finish(), "\uFFFD\uFFFD");
  EXPECT_EQ(detokenizer.finish(), "");
}

TEST(Detokenizer, DropsASpaceOnlyAtTheStartOfAText) {
  const Tokenizer tokenizer = load();
  const std::vector<TokenId> tokens{kEnd, kSpaceAb, kSpaceAb};
  EXPECT_EQ(decode(tokenizer, tokens), "<end> ab ab");
  EXPECT_EQ(decode(tokenizer, tokens, {.skip_special_tokens = true}), "ab ab");
  EXPECT_EQ(decode(tokenizer, tokens, {.skip_special_tokens = true, .continues_text = true}),
            " ab ab");
}

TEST(TokenizerFile, IsRefusedWithItsNameAndTheCause) {
  const auto split = [](std::string_view pattern) {
    return json_of(
        {.pre_tokenizer = fmt::format(
             R"({{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": {:?}}}}})",
             pattern)});
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "not valid JSON"},
      {json_of({}).substr(0, 900), "not valid JSON"},
      {std::string(5000, '[') + std::string(5000, ']'), "not valid JSON"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"[]", "\"model\" is missing"},
      {json_of({.normalizer = R"({"type": "Precompiled"})"}), "normalizer \"Precompiled\""},
      {json_of({.normalizer = R"({"type": 7})"}), "\"type\" has the wrong type: 7"},
      {json_of({.pre_tokenizer = R"({"type": "Whitespace"})"}), "pre-tokenizer \"Whitespace\""},
      {json_of({.model = R"("type": "Unigram")"}), "model \"Unigram\""},
      {json_of({.model = R"("dropout": 0.1)"}), "dropout"},
      {json_of({.model = R"("end_of_word_suffix": "</w>")"}), "end_of_word_suffix"},
      {json_of({.merges = R"("b a")"}), "\"b a\" needs a token"},
      {json_of({.merges = R"(["a"])"}), "not a pair"},
      {json_of({.last_id = "4000000000"}), "id 4000000000"},
      {split("(a"), "is invalid"},
      {split("a\\h"), "not supported at byte 1"},
      {split("[a[b]]"), "not supported at byte 2"},
      {split("a{1,3}+"), "not supported at byte 5"},
  };
  for (const auto& [json, cause] : cases) {
    EXPECT_THAT([&] { load(json); }, ThrowsMessage<Error>(testing::AllOf(
                                         HasSubstr("tokenizer.json: "), HasSubstr(cause))));
  }
  EXPECT_THAT([] { Tokenizer::load("absent.json"); },
              ThrowsMessage<Error>(HasSubstr("absent.json: No such file")));
}

}  // namespace
}  // namespace treadle
