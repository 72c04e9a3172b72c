#include "server/request_memory.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace treadle {
namespace {

constexpr int64_t kRequestBytes = 2048;
/// A choice's state in the scheduler, the engine, the generation and the writer.
constexpr int64_t kChoiceBytes = 1536;
/// A heap allocation's header and its owner.
constexpr int64_t kAllocationBytes = 48;
/// A state and an edge of the automaton.
constexpr int64_t kBytesPerStopByte = 80;
constexpr int64_t kChoiceFrameBytes = 256;
constexpr int64_t kBytesPerWrittenId = 8;

int64_t estimate_string_bytes(const std::string& text) {
  return kAllocationBytes + std::ssize(text);
}

int64_t estimate_json_bytes(const Json& json) {
  int64_t bytes = sizeof json + (json.is_structured() ? kAllocationBytes : 0);
  if (json.is_string()) bytes += estimate_string_bytes(json.get_ref<const std::string&>());
  if (json.is_array()) {
    for (const Json& item : json) bytes += estimate_json_bytes(item);
  }
  if (json.is_object()) {
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      bytes += estimate_string_bytes(key) + estimate_json_bytes(value);
    }
  }
  return bytes;
}

int64_t estimate_constraint_bytes(const Constraint& constraint) {
  int64_t bytes = std::ssize(constraint.source);
  for (const std::string& choice : constraint.choices) bytes += estimate_string_bytes(choice);
  for (const Constraint::Tool& tool : constraint.tools) {
    bytes += estimate_string_bytes(tool.name);
    if (tool.parameters) bytes += estimate_string_bytes(*tool.parameters);
  }
  return bytes;
}

int64_t count_prompt_tokens(const TextRequest& request) {
  int64_t token_count = 0;
  for (const auto& prompt : request.prompts) token_count += std::ssize(prompt);
  return token_count;
}

}  // namespace

int64_t estimate_request_bytes(const ApiRequest& request) {
  const TextRequest& text = request.text;
  // The writer and the engine each have one copy of the prompts and the sampling parameters.
  const int64_t word_count = count_prompt_tokens(text) + 2 * std::ssize(text.sampling.logit_bias) +
                             std::ssize(text.sampling.stop_tokens);
  int64_t bytes = kRequestBytes + kChoiceBytes * std::ssize(text.prompts) * text.n +
                  2 * (word_count * int64_t{sizeof(TokenId)} + std::ssize(text.cache_partition)) +
                  estimate_constraint_bytes(text.constraint) +
                  std::ssize(request.repeated_settings);
  for (const std::string& stop : text.reply.stop) bytes += kBytesPerStopByte * std::ssize(stop);
  for (const std::string& echo : request.echoes) bytes += estimate_string_bytes(echo);
  if (text.reply.schemas) bytes += estimate_json_bytes(*text.reply.schemas);
  return bytes;
}

OutputBudget make_output_budget(const ApiRequest& request, Reservation reservation,
                                bool reader_accumulates) {
  const TextRequest& text = request.text;
  // A chat completion describes its prompt once, and a completion in every choice.
  const int prompt_copy_count = text.reply.chat ? 1 : text.n;
  int64_t prompt_bytes =
      request.return_token_ids ? kBytesPerWrittenId * count_prompt_tokens(text) : 0;
  for (const std::string& echo : request.echoes) {
    const auto is_escaped = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
    prompt_bytes += std::ssize(echo) + 5 * std::ranges::count_if(echo, is_escaped);
  }
  return {.reservation = std::move(reservation),
          .fixed_bytes = kChoiceFrameBytes * std::ssize(text.prompts) * text.n +
                         prompt_bytes * prompt_copy_count + std::ssize(request.repeated_settings),
          .prompt_logprobs_copy_count = prompt_copy_count,
          .reader_accumulates = reader_accumulates};
}

bool is_slow_to_serialise(const ApiRequest& request, const Generation& generation) {
  // Text is mostly copied, and its estimate is far above its size. Numbers are formatted.
  const bool has_numbers = request.text.sampling.logprobs || request.return_token_ids;
  return generation.get_output_bytes() > (has_numbers ? 64 << 10 : 4 << 20);
}

}  // namespace treadle
