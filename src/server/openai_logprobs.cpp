#include "server/openai_logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "text/detokenizer.h"

namespace treadle {
namespace {

std::string label(const LogprobsWriter& writer, TokenId token) {
  return writer.tokens_as_ids ? fmt::format("token_id:{}", token)
                              : token_name(writer.tokenizer, token);
}

std::span<const TokenLogprob> likeliest(const Logprobs& logprobs, size_t count) {
  return std::span(logprobs.top).first(std::min(count, logprobs.top.size()));
}

/// The likeliest tokens, and then `token` if it is not among them.
std::vector<TokenLogprob> likeliest_and(TokenId token, const Logprobs& logprobs, size_t count) {
  const auto top = likeliest(logprobs, count);
  std::vector<TokenLogprob> entries(top.begin(), top.end());
  if (std::ranges::count(top, token, &TokenLogprob::token) == 0) {
    entries.push_back({token, logprobs.logprob});
  }
  return entries;
}

/// Writes an array with an item per token: null if it has no log-probability.
void write_each(JsonWriter& json, ScoredTokens scored, const auto& write_item) {
  json.array([&] {
    const size_t unscored = scored.tokens.size() - scored.logprobs.size();
    if (unscored > 0) json.value(nullptr);
    for (size_t i = 0; i < scored.logprobs.size(); ++i) {
      write_item(scored.tokens[unscored + i], scored.logprobs[i]);
    }
  });
}

}  // namespace

std::string token_name(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view bytes = tokenizer.bytes(token);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  std::string name = decode(tokenizer, {&token, 1}, {.continues_text = true});
  if (name == bytes) return name;
  name = "bytes:";
  for (const unsigned char byte : bytes) name += fmt::format("\\x{:02x}", byte);
  return name;
}

void LogprobsWriter::write_chat(JsonWriter& json, ScoredTokens scored) const {
  const auto write_fields = [&](TokenLogprob entry) {
    json.field("token", label(*this, entry.token));
    json.field("logprob", entry.logprob);
    json.key("bytes").array([&] {
      for (const unsigned char byte : tokenizer.bytes(entry.token)) json.value(byte);
    });
  };
  json.object([&] {
    write_each(json.key("content"), scored, [&](TokenId token, const Logprobs& logprobs) {
      json.object([&] {
        write_fields({token, logprobs.logprob});
        json.key("top_logprobs").array([&] {
          for (const TokenLogprob entry : likeliest(logprobs, top)) {
            json.object([&] { write_fields(entry); });
          }
        });
      });
    });
    json.field("refusal", nullptr);
  });
}

void LogprobsWriter::write_completion(JsonWriter& json, ScoredTokens scored, size_t& offset) const {
  json.object([&] {
    json.key("tokens").array([&] {
      for (const TokenId token : scored.tokens) json.value(label(*this, token));
    });
    json.key("text_offset").array([&] {
      for (const TokenId token : scored.tokens) {
        json.value(offset);
        const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
        offset += std::ranges::count_if(tokenizer.bytes(token), begins_character);
      }
    });
    write_each(json.key("token_logprobs"), scored,
               [&](TokenId, const Logprobs& logprobs) { json.value(logprobs.logprob); });
    write_each(json.key("top_logprobs"), scored, [&](TokenId token, const Logprobs& logprobs) {
      json.object([&] {
        for (const TokenLogprob entry : likeliest_and(token, logprobs, top)) {
          json.field(label(*this, entry.token), entry.logprob);
        }
      });
    });
  });
}

void LogprobsWriter::write_prompt(JsonWriter& json, ScoredTokens scored) const {
  write_each(json, scored, [&](TokenId token, const Logprobs& logprobs) {
    json.object([&] {
      int rank = 0;
      for (const TokenLogprob entry : likeliest_and(token, logprobs, top)) {
        json.key(std::to_string(entry.token)).object([&] {
          json.field("logprob", entry.logprob);
          json.field("rank", ++rank <= top ? std::optional(rank) : std::nullopt);
          json.field("decoded_token", label(*this, entry.token));
        });
      }
    });
  });
}

}  // namespace treadle
