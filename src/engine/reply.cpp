#include "engine/reply.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace treadle {
namespace {

using Kind = ReplyDelta::Kind;

template <class T>
void extend(std::vector<T>& items, std::vector<T> more) {
  if (items.empty()) {
    items = std::move(more);
  } else {
    items.insert(items.end(), std::move_iterator(more.begin()), std::move_iterator(more.end()));
  }
}

/// A model with no form of call is offered tools only when a grammar forces a call in bare JSON.
ReplyFormat parsed_format(const TextModel& model) {
  ReplyFormat format = model.reply_format();
  if (format.calls == ReplyFormat::Calls::none) format.calls = ReplyFormat::Calls::bare_json;
  return format;
}

}  // namespace

void append(Update& update, Update later) {
  extend(update.tokens, std::move(later.tokens));
  extend(update.logprobs, std::move(later.logprobs));
  extend(update.prompt_logprobs, std::move(later.prompt_logprobs));
  update.cached_tokens = std::max(update.cached_tokens, later.cached_tokens);
  update.queue_seconds = std::max(update.queue_seconds, later.queue_seconds);
  update.finish = later.finish;
  update.error = std::move(later.error);
  update.error_kind = later.error_kind;
}

void Reply::append(ReplyDelta delta) {
  if (delta.text.empty()) return;
  if (!deltas.empty() && deltas.back().kind == delta.kind && delta.kind != Kind::call) {
    deltas.back().text += delta.text;
  } else {
    deltas.push_back(std::move(delta));
  }
}

void Reply::append(Reply later) {
  choice = later.choice;
  for (ReplyDelta& delta : later.deltas) append(std::move(delta));
  treadle::append(update, std::move(later.update));
  stop_string = std::move(later.stop_string);
  reasoning_tokens += later.reasoning_tokens;
}

std::string Reply::text(Kind kind) const {
  std::string joined;
  for (const ReplyDelta& delta : deltas) {
    if (delta.kind == kind) joined += delta.text;
  }
  return joined;
}

std::optional<std::string> Reply::failure() const {
  if (update.finish == FinishReason::error) return update.error;
  if (update.finish == FinishReason::cancelled) return "the engine stopped";
  return std::nullopt;
}

ReplyDecoder::ReplyDecoder(const TextModel& model, const ReplySettings& settings, StopStrings stops,
                           std::span<const TokenId> prompt, int min_tokens)
    : settings_(settings),
      parser_(settings.chat
                  ? ReplyParser::create(
                        parsed_format(model), model.tokenizer(),
                        {.prompt = prompt, .tools = settings.tools, .schemas = settings.schemas})
                  : nullptr),
      detokenizer_(model.tokenizer(),
                   {.skip_special_tokens = settings.skip_special_tokens, .continues_text = true}),
      stops_(std::move(stops)),
      min_tokens_(min_tokens) {}

Reply ReplyDecoder::push(Update update) {
  Reply reply;
  size_t used = 0;
  while (used < update.tokens.size() && !stopped_) {
    const TokenId token = update.tokens[used++];
    ++tokens_;
    const bool stop_token = update.finish == FinishReason::stop && used == update.tokens.size();
    if (!stop_token || settings_.include_stop) read(token, reply);
  }
  if (update.finish && !stopped_) flush(reply);

  if (stopped_) {
    update.tokens.resize(used);
    if (!update.logprobs.empty()) update.logprobs.resize(used);
    update.finish = FinishReason::stop;
  }
  reply.update = std::move(update);
  return reply;
}

void ReplyDecoder::read(TokenId token, Reply& reply) {
  if (parser_) {
    for (ReplyDelta& delta : parser_->push({&token, 1})) emit(std::move(delta), reply);
  } else {
    emit({Kind::content, detokenizer_.push(token)}, reply);
  }
}

void ReplyDecoder::flush(Reply& reply) {
  if (parser_) {
    for (ReplyDelta& delta : parser_->finish()) emit(std::move(delta), reply);
  } else {
    emit({Kind::content, detokenizer_.finish()}, reply);
  }
  if (!stopped_) reply.append({Kind::content, stops_.finish()});
}

void ReplyDecoder::emit(ReplyDelta delta, Reply& reply) {
  if (stopped_) return;
  const int tokens = tokens_ - std::exchange(attributed_tokens_, tokens_);
  if (delta.kind == Kind::reasoning) {
    reply.reasoning_tokens += tokens;
    if (!settings_.include_reasoning) return;
  }
  if (delta.kind != Kind::content) {
    // No stop string spans two stretches of the answer, and deltas keep the model's order.
    reply.append({Kind::content, stops_.finish()});
    stopped_ = delta.kind == Kind::call && ++calls_ > 1 && !settings_.parallel_calls;
    if (stopped_) return;
  } else if (!settings_.stop.empty() && tokens_ > min_tokens_) {
    delta.text = stops_.push(delta.text);
    if (const auto matched = stops_.matched()) {
      stopped_ = true;
      reply.stop_string = settings_.stop[*matched];
      if (settings_.include_stop) delta.text += *reply.stop_string;
    }
  }
  reply.append(std::move(delta));
}

}  // namespace treadle
