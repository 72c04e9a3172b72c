#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/text_model.h"

namespace treadle::test {

/// The added tokens of the families, beyond those of `make_text_model`.
inline constexpr std::string_view kFamilyMarkers[] = {
    "<tool_response>",  "</tool_response>", "<|eot_id|>",   "<|eom_id|>",   "<|python_tag|>",
    "[TOOL_CALLS]",     "[CALL_ID]",        "[ARGS]",       "[THINK]",      "[/THINK]",
    "<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>", "<|\"|>",
    "<|tool_response>", "<turn|>"};

/// A reply format, with the parts of a short chat template from which it is detected. In them, `m`
/// is a message and `f` is the function of a call.
struct Family {
  std::string_view name;
  ReplyFormat::Calls calls;
  std::string_view reasoning;
  std::string_view content;
  std::string_view call;
};

inline constexpr std::string_view kThink = "<think>{{ m.reasoning }}</think>";
inline constexpr std::string_view kContent = "{{ m.content }}";

inline constexpr Family kFamilies[] = {
    {"none", ReplyFormat::Calls::none, "", "{% for part in m.content %}{{ part.text }}{% endfor %}",
     ""},
    {"harmony", ReplyFormat::Calls::harmony,
     "<|channel|>analysis<|message|>{{ m.reasoning }}<|end|><|start|>assistant",
     "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
     "{% if loop.first %} to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}{% endif "
     "%}"},
    {"tagged_json", ReplyFormat::Calls::tagged_json, kThink,
     "{{ '<tool_response>' if m.role == 'tool' }}{{ m.content.split('</think>')[-1] }}",
     "<tool_call>{{ f | tojson }}</tool_call>"},
    {"bare_json", ReplyFormat::Calls::bare_json, "",
     "{% if not m.tool_calls %}{{ m.content }}<|eot_id|>{% endif %}",
     R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}})"},
    {"listed_json", ReplyFormat::Calls::listed_json, "", kContent,
     "[TOOL_CALLS]{{ [f] | tojson }}"},
    {"named_json", ReplyFormat::Calls::named_json, "[THINK]{{ m.reasoning }}[/THINK]", kContent,
     "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"},
    {"tagged_xml", ReplyFormat::Calls::tagged_xml, kThink, kContent,
     "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}"
     "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"},
    {"tagged_braces", ReplyFormat::Calls::tagged_braces,
     "<|channel>thought\n{{ m.reasoning }}<channel|>", kContent,
     "<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>"},
};

inline TextModel make_family_model(const Family& family) {
  const std::string source =
      std::string(
          "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
          "{% for m in messages %}<|start|>{{ m.role }}{% if m.reasoning %}")
          .append(family.reasoning)
          .append("{% endif %}")
          .append(family.content)
          .append("{% for call in m.tool_calls %}{% set f = call.function %}")
          .append(family.call)
          .append(
              "{% endfor %}<|end|>{% endfor %}"
              "{% if add_generation_prompt %}<|start|>assistant{% endif %}");
  return make_text_model(source, {}, kFamilyMarkers);
}

/// One token for each marker in `bytes`, and for each other byte. `bytes` need not be UTF-8.
inline std::vector<TokenId> encode_bytes(const Tokenizer& tokenizer, std::string_view bytes) {
  std::vector<TokenId> tokens;
  while (!bytes.empty()) {
    const std::string_view candidate = bytes.substr(0, bytes.find_first_of(">]") + 1);
    const auto marker = tokenizer.find_added(candidate);
    tokens.push_back(marker.value_or(static_cast<uint8_t>(bytes[0])));
    bytes.remove_prefix(marker ? candidate.size() : 1);
  }
  return tokens;
}

}  // namespace treadle::test
