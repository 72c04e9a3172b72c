#include "server/openai_request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>

#include "server/constraint_fields.h"
#include "text/detokenizer.h"

namespace treadle {
namespace {

/// Fields of other servers that would change the result, each with the values that ask for nothing.
/// Fields that are not known at all are ignored, as vLLM ignores them.
constexpr std::string_view kUnsupported = R"({
  "allowed_token_ids": [], "audio": [], "bad_words": [[]], "chat_template": [],
  "do_sample": [true], "documents": [[]], "dry_multiplier": [0], "dynatemp_range": [0],
  "ebnf": [""], "epsilon_cutoff": [0], "eta_cutoff": [0], "function_call": ["none"],
  "functions": [[]], "grammar": [""], "guided_whitespace_pattern": [], "json_schema": [],
  "length_penalty": [1], "logits_processors": [[]], "lora": [[]], "lora_path": [""],
  "min_new_tokens": [0], "mirostat": [0], "modalities": [["text"]], "moderation": [],
  "n_cmpl": [1], "no_repeat_ngram_size": [0], "num_beams": [1], "num_return_sequences": [1],
  "priority": [0], "prompt_embeds": [], "random_seed": [], "regex": [""], "repeat_penalty": [1],
  "stop_regex": [[]], "structural_tag": [], "suffix": [""], "tfs_z": [1],
  "thinking_token_budget": [], "top_a": [0], "top_n_sigma": [-1, 0], "truncate_prompt_tokens": [],
  "typical_p": [1], "use_beam_search": [false], "verbosity": ["medium"], "web_search_options": [],
  "xtc_probability": [0]
})";

/// For a flag that only the other endpoint can turn.
void refuse_unless(const Fields& fields, std::string_view name, bool only) {
  if (fields.get<bool>(name).value_or(only) != only) {
    refuse_field(name, fmt::format("can only be {} on this endpoint", only));
  }
}

TokenId checked_token(int id, std::string_view field, const Tokenizer& tokenizer) {
  if (id < 0 || id >= tokenizer.size()) {
    refuse_field(field, fmt::format("has the token id {}, outside the vocabulary of {}", id,
                                    tokenizer.size()));
  }
  return id;
}

SamplingParams read_sampling(const Fields& fields, const ServedModel& model) {
  const Tokenizer& tokenizer = model.text.tokenizer();
  SamplingParams sampling = model.default_sampling;
  fields.read("temperature", sampling.temperature);
  fields.read("top_k", sampling.top_k);
  fields.read("top_p", sampling.top_p);
  fields.read("min_p", sampling.min_p);
  fields.read("presence_penalty", sampling.presence_penalty);
  fields.read("frequency_penalty", sampling.frequency_penalty);
  fields.read("repetition_penalty", sampling.repetition_penalty);
  fields.read("min_tokens", sampling.min_tokens);
  if (const Json* seed = fields.find("seed"); seed && (seed->is_number_unsigned() || *seed != -1)) {
    sampling.seed = fields.get<uint64_t>("seed");
  }
  if (const Json* ids = fields.array("stop_token_ids")) {
    sampling.stop_tokens = read_tokens(*ids, "stop_token_ids", tokenizer);
  }
  if (const Json* biases = fields.object("logit_bias")) {
    for (const auto& [key, bias] : biases->get_ref<const Json::object_t&>()) {
      int id = 0;
      const char* end = key.data() + key.size();
      if (std::from_chars(key.data(), end, id) != std::from_chars_result{end}) {
        refuse_field("logit_bias", "must have token ids as its keys");
      }
      sampling.logit_bias.emplace_back(checked_token(id, "logit_bias", tokenizer),
                                       json_as<float>(bias, "logit_bias"));
    }
  }
  validate(sampling, tokenizer.size());
  return sampling;
}

/// Each of the fields is one stop string, or an array of them.
std::vector<std::string> read_stops(const Fields& fields) {
  std::vector<std::string> stops;
  size_t byte_count = 0;
  for (const std::string_view name : {"stop", "stop_sequences"}) {
    const Json* stop = fields.find(name);
    if (!stop) continue;
    if (stop->is_object()) refuse_field(name, "must be a string or an array of strings");
    if (stops.size() + stop->size() > kMaxStops) {
      refuse_field(name, fmt::format("has over {} strings", kMaxStops));
    }
    // Iterating over a lone value yields that value.
    for (const Json& text : *stop) {
      byte_count += stops.emplace_back(json_as<std::string>(text, name)).size();
    }
    if (byte_count > kMaxStopBytes) {
      refuse_field(name, fmt::format("has over {} bytes", kMaxStopBytes));
    }
  }
  return stops;
}

/// The limit on the output, under any server's name for it. max_completion_tokens replaces
/// max_tokens, as in OpenAI's API; otherwise the lowest holds.
std::optional<int> read_max_tokens(const Fields& fields, int min_value,
                                   std::optional<int> default_value) {
  std::optional<int> limit = fields.get_within("max_tokens", min_value);
  if (const auto value = fields.get_within("max_completion_tokens", min_value)) limit = value;
  for (const std::string_view name :
       {"max_output_tokens", "max_new_tokens", "n_predict", "num_predict"}) {
    if (name.ends_with("predict") && fields.get<int>(name) == -1) {
      default_value.reset();  // In llama.cpp and Ollama, -1 is no limit.
    } else if (const auto value = fields.get_within(name, min_value)) {
      limit = std::min(*value, limit.value_or(*value));
    }
  }
  return limit ? limit : default_value;
}

/// The fields that both endpoints have, given the one that they spell differently.
ApiRequest read_shared(const Fields& fields, const ServedModel& model,
                       std::optional<int> logprobs) {
  static const Json unsupported = parse_body(kUnsupported);
  ApiRequest request{.model = model.name_in(fields), .logprobs = logprobs};
  fields.refuse_unsupported(unsupported);
  fields.read("stream", request.stream);
  if (const Json* options = fields.object("stream_options")) {
    Fields(*options).read("include_usage", request.include_usage);
    Fields(*options).read("continuous_usage_stats", request.continuous_usage);
  }
  fields.read("return_token_ids", request.return_token_ids);
  fields.read("return_tokens_as_token_ids", request.tokens_as_ids);
  request.prompt_logprobs = fields.get_within("prompt_logprobs", 0, kMaxTopLogprobs);
  if (request.prompt_logprobs && request.stream)
    refuse_field("prompt_logprobs", "cannot be streamed");

  TextRequest& text = request.text;
  text.n = fields.get_within("n", 1, kMaxN).value_or(1);
  if (fields.get<int>("best_of").value_or(text.n) != text.n) {
    refuse_field("best_of", "is not supported unless it equals n");
  }
  text.sampling = read_sampling(fields, model);
  text.sampling.logprobs = std::max(request.logprobs, request.prompt_logprobs);
  text.prompt_logprobs = request.prompt_logprobs.has_value();
  fields.read("ignore_eos", text.ignore_eos);
  fields.read("cache_salt", text.cache_partition);
  if (text.cache_partition.size() > kMaxSaltBytes) {
    refuse_field("cache_salt", fmt::format("has over {} bytes", kMaxSaltBytes));
  }
  text.reply.stop = read_stops(fields);
  read_answer_format(fields, text.constraint);
  fields.read("include_stop_str_in_output", text.reply.include_stop);
  return request;
}

std::optional<int> read_chat_logprobs(const Fields& fields) {
  const int top = fields.get_within("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (fields.get<bool>("logprobs").value_or(false)) return top;
  if (top > 0) refuse_field("top_logprobs", "needs logprobs to be true");
  return std::nullopt;
}

/// A grammar decides where the reply ends, and reads it from its start.
void refuse_beside_constraint(const Fields& fields, const TextRequest& text, bool continues) {
  constexpr std::string_view kComplaint =
      "cannot be used with a format, strict tools or a forced call";
  if (!text.constraint.binds()) return;
  if (fields.get<int>("min_tokens") > 0) refuse_field("min_tokens", kComplaint);
  if (continues) refuse_field("continue_final_message", kComplaint);
}

Json template_variables(const Fields& fields, const ServedModel& model) {
  const Json* given = fields.object("chat_template_kwargs");
  Json variables = given ? *given : Json::object();
  const Json defaults = parse_body(model.template_variables);
  // An effort that the request names outranks the server's defaults for the variables it sets.
  const bool has_effort = fields.find("reasoning_effort") != nullptr;
  for (const auto& [name, value] : defaults.get_ref<const Json::object_t&>()) {
    if (!has_effort || (name != "reasoning_effort" && name != "enable_thinking")) {
      variables.emplace(name, Json(value));
    }
  }
  return variables;
}

/// Calls `encode` with the most tokens worth counting. That is more than fit, so that a client
/// whose prompt is somewhat too long learns from the engine just how much to cut.
auto within_context(const ServedModel& model, const auto& encode) {
  constexpr size_t kAlwaysCounted = 4096;
  try {
    return encode(std::max(size_t{2} * model.context, kAlwaysCounted));
  } catch (const TooManyTokens& error) {
    throw Refusal(
        400, fmt::format(
                 "the prompt has at least {} tokens, but the maximum context length is {} tokens",
                 error.at_least, model.context));
  }
}

void add_prompt(const Json& prompt, const ServedModel& model, bool add_special_tokens,
                ApiRequest& request) {
  const Tokenizer& tokenizer = model.text.tokenizer();
  if (prompt.is_array()) {
    request.text.prompts.push_back(read_tokens(prompt, "prompt", tokenizer));
  } else {
    request.text.prompts.push_back(within_context(model, [&](size_t limit) {
      return tokenizer.encode(json_as<std::string>(prompt, "prompt"),
                              {.add_special_tokens = add_special_tokens, .limit = limit});
    }));
  }
  if (request.text.prompts.back().empty()) refuse_field("prompt", "must not be empty");
}

/// A prompt is a string or an array of token ids, and the field is one prompt or an array of them.
std::span<const Json> list_prompts(const Fields& fields, int n) {
  const Json* prompt = &fields.at("prompt");
  if (!prompt->is_array() || prompt->empty() || prompt->front().is_number()) return {prompt, 1};
  if (prompt->size() * n > kMaxChoices) {
    refuse_field("prompt", fmt::format("and n ask for {} choices, over the limit of {}",
                                       prompt->size() * n, kMaxChoices));
  }
  return prompt->get_ref<const Json::array_t&>();
}

ApiRequest read_chat(Json& body, const ServedModel& model, size_t limit) {
  const Fields fields(body);
  ApiRequest request = read_shared(fields, model, read_chat_logprobs(fields));
  refuse_unless(fields, "echo", false);
  refuse_unless(fields, "add_special_tokens", false);
  refuse_unless(fields, "skip_special_tokens", true);

  TextRequest& text = request.text;
  text.max_tokens = read_max_tokens(fields, 1, std::nullopt);

  text.reply.schemas = std::make_shared<const Json>(read_tools(fields, text.constraint));
  const Json& tools = *text.reply.schemas;
  const Json variables = template_variables(fields, model);
  ChatInput chat{.messages = &fields.at("messages"),
                 .tools = tools.empty() ? nullptr : &tools,
                 .variables = &variables};
  fields.read("add_generation_prompt", chat.add_generation_prompt);
  fields.read("continue_final_message", chat.continue_final_message);
  refuse_beside_constraint(fields, text, chat.continue_final_message);
  text.constraint.chat = text.reply.chat = true;
  text.reply.tools = chat.tools != nullptr;
  text.reply.parallel_calls = text.constraint.parallel_calls;
  fields.read("include_reasoning", text.reply.include_reasoning);
  if (chat.tools && !text.constraint.call_required &&
      model.text.reply_format().calls == ReplyFormat::Calls::none) {
    refuse_field("tools",
                 "need a tool_choice that forces a call: this model has no known form of call");
  }
  text.prompts.push_back(
      model.text.encode_chat(chat, fields.get<std::string>("reasoning_effort"), limit));
  return request;
}

}  // namespace

void ServedModel::require_name(const std::string& name) const {
  if (std::ranges::count(names, name) > 0) return;
  throw Refusal(
      404, fmt::format("there is no model {:?}; this server has {}", name.substr(0, 200), names),
      "model", "model_not_found");
}

std::string ServedModel::name_in(const Fields& request) const {
  const std::string name = request.get<std::string>("model").value_or("");
  if (!name.empty()) require_name(name);
  return name.empty() ? names.front() : name;
}

std::vector<TokenId> read_tokens(const Json& ids, std::string_view field,
                                 const Tokenizer& tokenizer) {
  if (!ids.is_array()) refuse_field(field, "must be an array of token ids");
  if (ids.size() > kMaxTokenIds)
    refuse_field(field,
                 fmt::format("has {} tokens, over the limit of {}", ids.size(), kMaxTokenIds));
  std::vector<TokenId> tokens;
  tokens.reserve(ids.size());
  for (const Json& id : ids) {
    tokens.push_back(checked_token(json_as<int>(id, field), field, tokenizer));
  }
  return tokens;
}

void check_decoded_size(std::span<const std::vector<TokenId>> arrays, std::string_view field,
                        const Tokenizer& tokenizer) {
  size_t byte_count = 0;
  for (const TokenId token : arrays | std::views::join) byte_count += tokenizer.bytes(token).size();
  if (byte_count > kMaxDecodedBytes) {
    refuse_field(field, fmt::format("would decode to {} bytes, over the limit of {}", byte_count,
                                    kMaxDecodedBytes));
  }
}

ApiRequest read_chat_request(Json& body, const ServedModel& model) {
  return within_context(model, [&](size_t limit) { return read_chat(body, model, limit); });
}

std::vector<TokenId> read_chat_prompt(Json& body, const ServedModel& model) {
  return std::move(read_chat(body, model, kMaxTokenIds).text.prompts.front());
}

ApiRequest read_completion_request(Json& body, const ServedModel& model) {
  constexpr int kDefaultMaxTokens = 16;
  const Fields fields(body);
  ApiRequest request =
      read_shared(fields, model, fields.get_within("logprobs", 0, kMaxTopLogprobs));

  TextRequest& text = request.text;
  const bool echo = fields.get<bool>("echo").value_or(false);
  if (echo && request.logprobs) text.prompt_logprobs = true;
  text.max_tokens =
      read_max_tokens(fields, echo || text.prompt_logprobs ? 0 : 1, kDefaultMaxTokens);
  static const Json chat_only =
      parse_body(R"({"messages": [[]], "tools": [[]], "top_logprobs": [0]})");
  fields.refuse_unsupported(chat_only);
  fields.read("skip_special_tokens", text.reply.skip_special_tokens);
  refuse_beside_constraint(fields, text, /*continues=*/false);

  const Tokenizer& tokenizer = model.text.tokenizer();
  const bool add_special_tokens = fields.get<bool>("add_special_tokens").value_or(true);
  const std::span<const Json> prompts = list_prompts(fields, text.n);
  for (const Json& prompt : prompts) add_prompt(prompt, model, add_special_tokens, request);
  if (!echo) return request;
  check_decoded_size(text.prompts, "prompt", tokenizer);
  for (const auto [prompt, tokens] : std::views::zip(prompts, text.prompts)) {
    request.echoes.push_back(prompt.is_string() ? prompt.get<std::string>()
                                                : decode(tokenizer, tokens));
  }
  return request;
}

}  // namespace treadle
