#include "server/openai_response.h"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "server/json_writer.h"
#include "server/openai_logprobs.h"
#include "server/request_memory.h"

namespace treadle {
namespace {

using Kind = ReplyDelta::Kind;

/// Writes a choice's stretches as events, or joins them and writes them once. One function writes
/// both, so the two cannot disagree.
class OpenAiWriter : public BodyWriter {
 public:
  OpenAiWriter(Pipeline& pipeline, ApiRequest request, GenerationContext context)
      : tokenizer_(pipeline.text.tokenizer()),
        request_(std::move(request)),
        choices_(request_.text.prompts.size() * request_.text.n),
        prompt_logprobs_(request_.text.prompt_logprobs ? request_.text.prompts.size() : 0),
        generation_(pipeline, request_.text, std::move(context)) {
    for (const auto& prompt : request_.text.prompts) prompt_tokens_ += prompt.size();
  }

  bool advance(HttpResponse& response) override {
    for (Reply& reply : generation_.poll()) {
      if (const auto failure = find_http_error(reply)) {
        fail(response, *failure);
        return true;
      }
      count(reply);
      const int choice = reply.choice;
      const bool scored = awaits_prompt_logprobs(reply) && choice % request_.text.n == 0;
      if (scored) prompt_logprobs_[prompt_index(reply)] = std::move(reply.update.prompt_logprobs);
      if (request_.stream && !awaits_prompt_logprobs(reply)) {
        write_delta(response.body, reply);
      } else {
        choices_[choice].whole.append(std::move(reply));
      }
      for (int other = 1; scored && request_.stream && other < request_.text.n; ++other) {
        const Reply held = std::exchange(choices_[choice + other].whole, {});
        if (held.choice != 0) write_delta(response.body, held);
      }
    }
    if (!generation_.done()) return false;

    if (request_.stream) {
      if (request_.include_usage) write_event(response.body, true, [](JsonWriter&) {});
      response.body += kLastEvent;
    } else {
      if (is_slow()) response.body.reserve(generation_.get_output_bytes());
      write_envelope(response.body, true, [&](JsonWriter& json) {
        for (const Choice& choice : choices_) write_choice(json, choice.whole);
      });
    }
    return true;
  }

  void fail(HttpResponse& response, const Refusal& failure) override {
    const std::string error = openai_error(failure);
    if (request_.stream) {
      response.body += fmt::format("data: {}\n\n{}", error, kLastEvent);
    } else {
      response.status = failure.status;
      response.body = error;
    }
  }

  bool is_slow() const override { return is_slow_to_serialise(request_, generation_); }

 private:
  static constexpr std::string_view kLastEvent = "data: [DONE]\n\n";

  struct Choice {
    Reply whole;  ///< In a stream, only what waits for its prompt's log-probabilities.
    bool begun = false;
    int calls = 0;
    int cached_tokens = 0;
    size_t text_offset = 0;
  };

  bool is_chat() const { return request_.text.reply.chat; }
  size_t prompt_index(const Reply& reply) const { return reply.choice / request_.text.n; }
  std::span<const TokenId> prompt(const Reply& reply) const {
    return request_.text.prompts[prompt_index(reply)];
  }
  LogprobsWriter logprobs_writer(int top) const {
    return {tokenizer_, top, request_.tokens_as_ids};
  }

  bool awaits_prompt_logprobs(const Reply& reply) const {
    return request_.text.prompt_logprobs && !prompt_logprobs_[prompt_index(reply)];
  }
  const std::vector<Logprobs>& get_prompt_logprobs(const Reply& reply) const {
    return *prompt_logprobs_[prompt_index(reply)];
  }

  void write_delta(std::string& out, const Reply& reply) {
    if (!reply.deltas.empty() || reply.update.finish || !choices_[reply.choice].begun ||
        request_.logprobs || request_.return_token_ids) {
      write_event(out, request_.continuous_usage,
                  [&](JsonWriter& json) { write_choice(json, reply); });
    }
  }

  void count(const Reply& reply) {
    completion_tokens_ += reply.update.tokens.size();
    reasoning_tokens_ += reply.reasoning_tokens;
    // A prompt counts once however many choices it has, and so do its cached tokens.
    int& counted = choices_[reply.choice].cached_tokens;
    if (reply.choice % request_.text.n == 0 && counted == 0) {
      counted = reply.update.cached_tokens;
      cached_tokens_ += counted;
    }
  }

  void write_event(std::string& out, bool with_usage, const auto& write_choices) {
    out += "data: ";
    write_envelope(out, with_usage, write_choices);
    out += "\n\n";
  }

  void write_envelope(std::string& out, bool with_usage, const auto& write_choices) {
    JsonWriter json(out);
    json.object([&] {
      json.field("id", id_);
      json.field("object", !is_chat()        ? "text_completion"
                           : request_.stream ? "chat.completion.chunk"
                                             : "chat.completion");
      json.field("created", created_);
      json.field("model", request_.model);
      json.key("choices").array([&] { write_choices(json); });
      if (with_usage) write_usage(json.key("usage"));
      // Chat has one prompt, which vLLM describes here and not in each choice.
      if (is_chat() && !std::exchange(begun_, true)) write_prompt_fields(json, choices_[0].whole);
    });
  }

  void write_usage(JsonWriter& json) const {
    json.object([&] {
      json.field("prompt_tokens", prompt_tokens_);
      json.field("completion_tokens", completion_tokens_);
      json.field("total_tokens", prompt_tokens_ + completion_tokens_);
      json.key("prompt_tokens_details").object([&] {
        json.field("cached_tokens", cached_tokens_);
      });
      if (!is_chat()) return;
      json.key("completion_tokens_details").object([&] {
        json.field("reasoning_tokens", reasoning_tokens_);
      });
    });
  }

  void write_prompt_fields(JsonWriter& json, const Reply& reply) const {
    if (request_.return_token_ids) json.field("prompt_token_ids", prompt(reply));
    if (request_.prompt_logprobs) {
      logprobs_writer(*request_.prompt_logprobs)
          .write_prompt(json.key("prompt_logprobs"), {prompt(reply), get_prompt_logprobs(reply)});
    }
  }

  void write_choice(JsonWriter& json, const Reply& reply) {
    json.object([&] {
      json.field("index", reply.choice);
      if (is_chat()) {
        json.key(request_.stream ? "delta" : "message").object([&] { write_message(json, reply); });
      } else {
        write_text(json, reply);
      }
      write_logprobs(json.key("logprobs"), reply);
      write_finish(json, reply);
      if (request_.return_token_ids) json.field("token_ids", std::span(reply.update.tokens));
    });
    choices_[reply.choice].begun = true;
  }

  bool echoes(const Reply& reply) const {
    return !request_.echoes.empty() && !choices_[reply.choice].begun;
  }

  void write_text(JsonWriter& json, const Reply& reply) const {
    json.field("text",
               echoes(reply) ? request_.echoes[prompt_index(reply)] + reply.text() : reply.text());
    if (!choices_[reply.choice].begun) write_prompt_fields(json, reply);
  }

  void write_message(JsonWriter& json, const Reply& reply) {
    const bool first = !choices_[reply.choice].begun;
    const bool calls = std::ranges::any_of(reply.deltas, [](const ReplyDelta& delta) {
      return delta.kind == Kind::call || delta.kind == Kind::arguments;
    });
    if (first) json.field("role", "assistant");
    if (const std::string content = reply.text(); !content.empty() || (first && !calls)) {
      json.field("content", content);
    } else if (first) {
      json.field("content", nullptr);
    }
    if (const std::string reasoning = reply.text(Kind::reasoning); !reasoning.empty()) {
      json.field("reasoning", reasoning);
      json.field("reasoning_content", reasoning);
    }
    if (calls) json.key("tool_calls").array([&] { write_calls(json, reply); });
    if (!request_.stream) json.field("refusal", nullptr);
  }

  void write_calls(JsonWriter& json, const Reply& reply) {
    struct Call {
      std::string name;  ///< Empty if an earlier stretch began the call.
      std::string arguments;
    };
    std::vector<Call> calls;
    for (const auto& [kind, text] : reply.deltas) {
      if (kind == Kind::call) calls.push_back({.name = text});
      if (kind == Kind::arguments)
        (calls.empty() ? calls.emplace_back() : calls.back()).arguments += text;
    }
    int& begun = choices_[reply.choice].calls;
    for (const Call& call : calls) {
      const bool begins = !call.name.empty();
      if (begins) ++begun;
      json.object([&] {
        if (request_.stream) json.field("index", begun - 1);
        if (begins) {
          json.field("id", "call_" + random_id());
          json.field("type", "function");
        }
        json.key("function").object([&] {
          if (begins) json.field("name", call.name);
          json.field("arguments", call.arguments);
        });
      });
    }
  }

  void write_logprobs(JsonWriter& json, const Reply& reply) {
    if (!request_.logprobs) return json.value(nullptr);
    const LogprobsWriter writer = logprobs_writer(*request_.logprobs);
    const Update& update = reply.update;
    if (is_chat()) return writer.write_chat(json, {update.tokens, update.logprobs});

    Update shown;
    if (echoes(reply)) {
      shown = {.tokens = request_.text.prompts[prompt_index(reply)],
               .logprobs = get_prompt_logprobs(reply)};
    }
    append(shown, {.tokens = update.tokens, .logprobs = update.logprobs});
    writer.write_completion(json, {shown.tokens, shown.logprobs},
                            choices_[reply.choice].text_offset);
  }

  void write_finish(JsonWriter& json, const Reply& reply) const {
    const Update& update = reply.update;
    json.key("finish_reason");
    if (!update.finish) return json.value(nullptr);
    if (update.finish == FinishReason::length) return json.value("length");
    json.value(choices_[reply.choice].calls > 0 ? "tool_calls" : "stop");
    // vLLM's field for a stop that the request itself named.
    if (reply.stop_string) {
      json.field("stop_reason", *reply.stop_string);
    } else if (!update.tokens.empty() &&
               std::ranges::count(request_.text.sampling.stop_tokens, update.tokens.back()) > 0) {
      json.field("stop_reason", update.tokens.back());
    }
  }

  const Tokenizer& tokenizer_;
  const ApiRequest request_;
  const std::string id_ = (is_chat() ? "chatcmpl-" : "cmpl-") + random_id();
  const std::time_t created_ = std::time(nullptr);
  std::vector<Choice> choices_;
  /// Per prompt, if they are requested: absent until its first choice has reported them.
  std::vector<std::optional<std::vector<Logprobs>>> prompt_logprobs_;
  bool begun_ = false;
  size_t prompt_tokens_ = 0;
  size_t cached_tokens_ = 0;
  size_t completion_tokens_ = 0;
  size_t reasoning_tokens_ = 0;
  Generation generation_;
};

}  // namespace

std::unique_ptr<BodyWriter> start_openai_reply(Pipeline& pipeline, ApiRequest request,
                                               GenerationContext context) {
  return std::make_unique<OpenAiWriter>(pipeline, std::move(request), std::move(context));
}

std::string openai_error(const Refusal& refusal) {
  const auto unless_empty = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  std::string body;
  JsonWriter json(body);
  json.object([&] {
    json.key("error").object([&] {
      json.field("message", refusal.what());
      json.field("type", refusal.status >= 500   ? "server_error"
                         : refusal.status == 429 ? "rate_limit_error"
                                                 : "invalid_request_error");
      json.field("param", unless_empty(refusal.field));
      json.field("code", unless_empty(refusal.code));
    });
  });
  return body;
}

}  // namespace treadle
