#pragma once

#include <fmt/ranges.h>

#include <string>
#include <string_view>
#include <vector>

#include "chat/folder.h"
#include "engine/text_model.h"

namespace treadle {

inline constexpr TokenId kBos = 256;
inline constexpr TokenId kEnd = 257;
inline constexpr int kTestVocabulary = 268;

inline constexpr std::string_view kTestTemplate =
    "{% if tools %}<tool_call>{{ tools[0].function.name }}</tool_call>{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if reasoning_effort is defined %}{{ reasoning_effort }},{{ enable_thinking }},{% endif %}"
    "{% if add_generation_prompt %}assistant:{% endif %}";

/// Token N < 256 is byte N. The tokenizer adds a BOS, and replies have Qwen's tags.
inline TextModel make_text_model(std::string_view chat_template = kTestTemplate,
                                 const std::vector<TokenId>& end_tokens = {},
                                 std::span<const std::string_view> extra_markers = {}) {
  std::vector<std::string> bytes(256);
  for (int i = 0; i < 256; ++i) bytes[i] = fmt::format(R"("<0x{0:02X}>": {0})", i);
  std::vector<std::string> added;
  std::vector<std::string_view> markers = {
      "<|bos|>",   "<|end|>",     "<think>",     "</think>", "<tool_call>", "</tool_call>",
      "<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>",  "<|constrain|>"};
  markers.append_range(extra_markers);
  added.reserve(markers.size());
  for (const std::string_view marker : markers) {
    added.push_back(fmt::format(R"({{"id": {}, "content": {:?}, "special": {}}})",
                                kBos + added.size(), marker, marker.contains('|')));
  }
  const std::string tokenizer = fmt::format(
      R"({{"added_tokens": [{}], "decoder": {{"type": "ByteFallback"}},
           "post_processor": {{"type": "TemplateProcessing",
             "single": [{{"SpecialToken": {{"id": "b"}}}}, {{"Sequence": {{"id": "A"}}}}],
             "special_tokens": {{"b": {{"ids": [{}]}}}}}},
           "model": {{"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {{{}}}}}}})",
      fmt::join(added, ","), kBos, fmt::join(bytes, ","));
  const Folder folder{
      {"tokenizer.json", tokenizer},
      {"tokenizer_config.json", R"({"bos_token": "<|bos|>", "eos_token": "<|end|>"})"},
      {"chat_template.jinja", std::string(chat_template)}};
  return TextModel::load(folder.path, end_tokens);
}

}  // namespace treadle
