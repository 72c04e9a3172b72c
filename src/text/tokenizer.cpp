#include "text/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/unicode.h"

namespace treadle {
namespace {

using tokenizer::Pipeline;

/// The parts of `ranges` inside `part`, counted from its start.
std::vector<TextRange> clip(std::span<const TextRange> ranges, TextRange part) {
  std::vector<TextRange> clipped;
  auto range = std::ranges::upper_bound(ranges, part.begin, {}, &TextRange::end);
  for (; range != ranges.end() && range->begin < part.end; ++range) {
    clipped.push_back({std::max(range->begin, part.begin) - part.begin,
                       std::min(range->end, part.end) - part.begin, range->is_literal});
  }
  return clipped;
}

/// The tokens so far, which never pass a limit.
struct Output {
  void require_room(size_t more) const {
    if (tokens.size() + more > limit) throw TooManyTokens(tokens.size() + more, limit);
  }

  void add(TokenId token) {
    require_room(1);
    tokens.push_back(token);
  }

  void add_word(const tokenizer::Bpe& bpe, std::string_view word) {
    // A lower bound on the token count is much cheaper than merging.
    constexpr size_t kLongWord = 1024;
    const size_t room = limit - tokens.size();
    if (word.size() > std::max(kLongWord, room)) require_room(bpe.fewest_tokens(word, room));
    bpe.encode(word, tokens);
    require_room(0);
  }

  size_t limit;
  std::vector<TokenId> tokens;
};

/// Encodes text that lies between the added tokens that are matched before normalising.
void encode_part(const Pipeline& pipeline, tokenizer::MarkedText part, bool starts_text,
                 Output& output) {
  for (const tokenizer::Normalizer& normalizer : pipeline.normalizers) normalizer(part);
  const tokenizer::WordSink encode_word = [&](std::string_view word) {
    output.add_word(pipeline.bpe, word);
  };
  const auto add = [&](TokenId token) { output.add(token); };
  pipeline.normalized_tokens.split(part.text, part.plain, add, [&](TextRange rest) {
    pipeline.pre_tokenizer.split(tokenizer::slice(part.text, rest), starts_text && rest.begin == 0,
                                 encode_word);
  });
}

}  // namespace

TooManyTokens::TooManyTokens(size_t at_least, size_t limit)
    : InvalidArgument(
          fmt::format("the text has at least {} tokens, over the limit of {}", at_least, limit)),
      at_least(at_least) {}

struct Tokenizer::State : Pipeline {};

Tokenizer::Tokenizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

Tokenizer Tokenizer::load(const std::filesystem::path& tokenizer_json) {
  auto state = std::make_unique<State>(State{tokenizer::read_pipeline(tokenizer_json)});
  return Tokenizer(std::move(state));
}

Tokenizer Tokenizer::parse(std::string_view json) {
  return Tokenizer(std::make_unique<State>(State{tokenizer::parse_pipeline(json)}));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  constexpr size_t kMaxBytes = size_t{1} << 27;
  if (text.size() > kMaxBytes) {
    fail<InvalidArgument>("the text has {} bytes, and at most {} can be encoded", text.size(),
                          kMaxBytes);
  }
  if (const size_t valid = tokenizer::valid_length(text); valid < text.size()) {
    fail<InvalidArgument>("the text is not valid UTF-8 at byte {}", valid);
  }
  std::vector<TextRange> plain(options.plain.begin(), options.plain.end());
  std::erase_if(plain, [](TextRange range) { return range.begin == range.end; });

  Output output{.limit = options.limit};
  const auto add = [&](TokenId token) { output.add(token); };
  if (options.add_special_tokens) std::ranges::for_each(state_->prefix, add);
  state_->raw_tokens.split(text, plain, add, [&](TextRange part) {
    encode_part(*state_, {std::string(tokenizer::slice(text, part)), clip(plain, part)},
                part.begin == 0, output);
  });
  if (options.add_special_tokens) std::ranges::for_each(state_->suffix, add);
  return std::move(output.tokens);
}

int Tokenizer::size() const { return state_->decoded.size(); }

std::string_view Tokenizer::bytes(TokenId token) const { return state_->decoded[token]; }

bool Tokenizer::is_special(TokenId token) const { return state_->special.contains(token); }

bool Tokenizer::is_control(TokenId token) const { return state_->control.contains(token); }

DecodeRules Tokenizer::decode_rules() const { return state_->decode_rules; }

std::optional<TokenId> Tokenizer::find_added(std::string_view content) const {
  const auto added = state_->added.find(content);
  if (added == state_->added.end()) return std::nullopt;
  return added->second;
}

}  // namespace treadle
