#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace treadle {

/// A conversation to render. The JSON is borrowed for the call; a null pointer means absent.
struct ChatInput {
  /// An array of messages as OpenAI's chat API has them.
  const nlohmann::ordered_json* messages = nullptr;
  /// An array of {"type": "function", "function": {...}}.
  const nlohmann::ordered_json* tools = nullptr;
  /// An object of further template variables, such as enable_thinking or reasoning_effort.
  const nlohmann::ordered_json* variables = nullptr;
  bool add_generation_prompt = true;
  /// Leave the last message open, so that the model carries on with it. Takes the place of the
  /// generation prompt.
  bool continue_final_message = false;
};

/// Encode it with `{.plain = plain}` and without added special tokens: the template writes the BOS.
struct RenderedChat {
  std::string text;
  /// The sorted, disjoint parts of `text` that came from the request.
  std::vector<TextRange> plain;
};

/// A checkpoint's chat template and the special tokens it names. Safe to use from many threads.
class ChatTemplate {
 public:
  /// Reads chat_template.jinja, tokenizer_config.json and special_tokens_map.json, each if it is
  /// there. A base model loads too: it has special tokens and nothing to render.
  /// `replacement`, if given, is a file with a template to use in place of the checkpoint's.
  static ChatTemplate load(const std::filesystem::path& folder,
                           const std::filesystem::path& replacement = {});
  /// For a checkpoint that is one file, which errors name. `source` is empty for a base model, and
  /// so is the text of a token that it lacks.
  static ChatTemplate parse(std::string_view source, std::string_view bos_token,
                            std::string_view eos_token, const std::filesystem::path& file);

  /// False for a base model.
  bool exists() const;
  /// Whether the template's source contains `text`.
  bool mentions(std::string_view text) const;
  /// The text of "eos_token", "bos_token" and the like. Empty if the checkpoint names none.
  std::string_view special_token(std::string_view name) const;

  /// Checks the messages, puts them in the shape that this template reads, and renders them.
  /// Throws InvalidArgument for a bad conversation, also when it is the template that refuses it.
  RenderedChat render(const ChatInput& input) const;
  /// Hands the messages to the template as they are, as `transformers` does.
  RenderedChat render_verbatim(const ChatInput& input) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  std::shared_ptr<const State> state_;
};

}  // namespace treadle
