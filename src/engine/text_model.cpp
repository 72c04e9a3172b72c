#include "engine/text_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"

namespace treadle {

TextModel::TextModel(Tokenizer tokenizer, ChatTemplate chat_template,
                     std::span<const TokenId> end_tokens)
    : tokenizer_(std::move(tokenizer)),
      chat_template_(std::move(chat_template)),
      reply_format_(ReplyFormat::detect(tokenizer_, chat_template_)) {
  std::set<TokenId> ends(end_tokens.begin(), end_tokens.end());
  ends.insert(reply_format_.end_tokens.begin(), reply_format_.end_tokens.end());
  if (const auto eos = tokenizer_.find_added(chat_template_.special_token("eos_token"))) {
    ends.insert(*eos);
  }
  end_tokens_.assign(ends.lower_bound(0), ends.lower_bound(tokenizer_.size()));

  const auto bos = tokenizer_.find_added(chat_template_.special_token("bos_token"));
  const auto added = tokenizer_.encode("", {.add_special_tokens = true});
  if ((!added.empty() && added.front() == bos) || chat_template_.mentions("bos_token")) bos_ = bos;
}

TextModel TextModel::load(const std::filesystem::path& folder,
                          std::span<const TokenId> end_tokens) {
  return {Tokenizer::load(folder / "tokenizer.json"), ChatTemplate::load(folder), end_tokens};
}

std::vector<TokenId> TextModel::encode_chat(ChatInput chat,
                                            const std::optional<std::string>& reasoning_effort,
                                            size_t limit) const {
  nlohmann::ordered_json variables;
  if (reasoning_effort) {
    constexpr std::array kEfforts = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    const auto* effort = std::ranges::find(kEfforts, *reasoning_effort);
    if (effort == kEfforts.end()) {
      fail<InvalidArgument>("reasoning_effort must be one of {}", fmt::join(kEfforts, ", "));
    }
    if (chat.variables) variables = *chat.variables;
    // Harmony has only low, medium and high.
    if (reply_format_.calls == ReplyFormat::Calls::harmony) {
      effort = std::clamp(effort, &kEfforts[2], &kEfforts[4]);
    }
    variables.emplace("reasoning_effort", *effort);
    variables.emplace("enable_thinking", *reasoning_effort != "none");
    chat.variables = &variables;
  }
  const RenderedChat rendered = chat_template_.render(chat);
  std::vector<TokenId> tokens =
      tokenizer_.encode(rendered.text, {.plain = rendered.plain, .limit = limit});
  // Most templates write the BOS themselves, and some leave it to the tokenizer.
  if (bos_ && (tokens.empty() || tokens.front() != *bos_)) tokens.insert(tokens.begin(), *bos_);
  return tokens;
}

}  // namespace treadle
