#include "text/chat_template.h"

#include <optional>

#include "base/error.h"
#include "base/file.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/json.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"
#include "text/messages.h"
#include "text/tokenizer/unicode.h"

namespace treadle {
namespace {

using namespace jinja;
namespace fs = std::filesystem;

/// Appended to the content that is to be continued. It is found by its `Origin::continuation`,
/// which no request can produce, and never by its bytes. The space shows whether the template trims
/// it.
constexpr std::string_view kContinuationPlaceholder = "X ";

struct Variant {
  std::string source;
  Body body;
  MessageShape shape;
};

Dict read_config(const fs::path& path) {
  if (!fs::exists(path)) return {};
  const Value config = parse_json(read_file(path, kMaxTextBytes), Origin::checkpoint);
  if (!config.is(Type::dict)) fail("{}: expected a JSON object", path.string());
  return config.as_dict();
}

/// A special token is its text, or an object with that as its content.
void add_special_tokens(const Dict& config, Dict& tokens) {
  for (const auto& [name, value] : config.entries()) {
    const Value text = value.is(Type::dict) ? value.as_dict().get("content") : value;
    if (name.as_view().ends_with("_token") && text.is(Type::text)) tokens.set(name, text);
  }
}

Text render_messages(const Variant& variant, Dict variables, const Value& messages,
                     const Value& tools, bool add_generation_prompt) {
  variables.set("messages", trust_roles(messages));
  variables.set("tools", tools);
  variables.set("add_generation_prompt", add_generation_prompt);
  if (!variables.find("documents")) variables.set("documents", None{});
  return render(variant.body, variables);
}

Variant compile(std::string_view source, const fs::path& path, const Dict& special_tokens) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (source.starts_with(kByteOrderMark)) source.remove_prefix(kByteOrderMark.size());
  Variant variant{std::string(source)};
  try {
    if (source.empty()) fail("it is empty");
    if (source.starts_with("version https://git-lfs")) {
      fail("this is a Git LFS pointer; run `git lfs pull` to fetch the file");
    }
    if (const size_t valid = tokenizer::valid_length(source); valid < source.size()) {
      fail("it is not valid UTF-8 at byte {}", valid);
    }
    variant.body = jinja::parse(source);
  } catch (const Error& error) {
    fail("{}: chat template: {}", path.string(), error.what());
  }
  variant.shape = MessageShape::probe([&](const Value& messages) {
    try {
      return std::string(render_messages(variant, special_tokens, messages, None{}, false).view());
    } catch (const InvalidArgument&) {
      return std::string();
    }
  });
  return variant;
}

/// The template called `name`: in `file`, or else in the configuration.
std::optional<Variant> find_variant(const char* name, const fs::path& file, const Dict& config,
                                    const fs::path& config_path, const Dict& special_tokens) {
  if (fs::exists(file)) return compile(read_file(file, kMaxSourceBytes), file, special_tokens);
  const Value field = config.get("chat_template");
  if (!field.truthy()) return {};
  const Value named =
      field.is(Type::list) ? field : List{{Dict{{"name", "default"}, {"template", field}}}};
  for (const Value& entry : named.as_list().items) {
    const Value source = entry.is(Type::dict) ? entry.as_dict().get("template") : Value();
    if (!source.is(Type::text)) {
      fail("{}: chat_template: expected a string or a list of named templates",
           config_path.string());
    }
    if (entry.as_dict().get("name") == name)
      return compile(source.as_view(), config_path, special_tokens);
  }
  return {};
}

Value from_request(const nlohmann::ordered_json* json) {
  return json ? from_json(*json, Origin::request) : None{};
}

Value append_continuation_placeholder(const Value& messages) {
  List marked = messages.as_list();
  if (marked.items.empty()) fail<InvalidArgument>("there is no message to continue");
  Dict last = marked.items.back().as_dict();
  if (last.get("tool_calls").truthy()) {
    fail<InvalidArgument>(
        "the final message has tool calls, so it cannot be continued (continue_final_message); "
        "append their results");
  }
  last.set("content", apply(Operator::add, last.get("content"),
                            Text(kContinuationPlaceholder, Origin::continuation)));
  marked.items.back() = std::move(last);
  return marked;
}

/// The text before the last copy of the placeholder, without any earlier copies.
Text truncate_at_continuation(const Text& text) {
  Text kept;
  const OriginRange* last = nullptr;
  for (const OriginRange& range : text.origin_ranges()) {
    if (range.origin != Origin::continuation) continue;
    kept.append(text, last ? last->end : 0, range.begin);
    last = &range;
  }
  if (!last) {
    fail<InvalidArgument>("continue_final_message: the chat template leaves that message out");
  }
  const bool was_trimmed = last->end - last->begin < kContinuationPlaceholder.size();
  return was_trimmed ? strip(kept, Side::right) : kept;
}

}  // namespace

struct ChatTemplate::State {
  RenderedChat render(const ChatInput& input, bool normalize) const;
  Dict variables_for(const ChatInput& input) const;

  Dict special_tokens;
  std::optional<Variant> standard;
  std::optional<Variant> for_tools;
};

Dict ChatTemplate::State::variables_for(const ChatInput& input) const {
  Dict variables = special_tokens;
  const Value given = from_request(input.variables);
  if (given.is(Type::none)) return variables;
  if (!given.is(Type::dict)) fail<InvalidArgument>("the template's variables must be an object");
  for (const auto& [name, value] : given.as_dict().entries()) {
    if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
      fail<InvalidArgument>("'{}' cannot be set as a template variable", name.as_view());
    }
    if (!value.is(Type::none)) variables.set(name, value);
  }
  return variables;
}

RenderedChat ChatTemplate::State::render(const ChatInput& input, bool normalize) const {
  const Budget budget;
  Value messages = from_request(input.messages), tools = from_request(input.tools);
  const std::optional<Variant>& variant = tools.truthy() && for_tools ? for_tools : standard;
  if (!variant) fail<InvalidArgument>("this model has no chat template");
  if (normalize) {
    messages = normalize_messages(messages, variant->shape);
    tools = normalize_tools(tools, variant->shape);
  }
  if (input.continue_final_message) messages = append_continuation_placeholder(messages);
  if (normalize) messages = variant->shape.convert_content_to_parts(messages);

  Text text = render_messages(*variant, variables_for(input), messages, tools,
                              input.add_generation_prompt && !input.continue_final_message);
  if (input.continue_final_message) text = truncate_at_continuation(text);
  return {std::string(text.view()), text.request_ranges()};
}

ChatTemplate ChatTemplate::load(const fs::path& folder, const fs::path& replacement) {
  const fs::path config_path = folder / "tokenizer_config.json";
  const Dict config = read_config(config_path);
  State state;
  add_special_tokens(read_config(folder / "special_tokens_map.json"), state.special_tokens);
  add_special_tokens(config, state.special_tokens);
  const auto find = [&](const char* name, const char* file) {
    return find_variant(name, folder / file, config, config_path, state.special_tokens);
  };
  if (replacement.empty()) {
    state.standard = find("default", "chat_template.jinja");
    if (!state.standard) {
      // A multimodal checkpoint may keep it with its processor.
      const fs::path path = folder / "chat_template.json";
      state.standard = find_variant("default", {}, read_config(path), path, state.special_tokens);
    }
    state.for_tools = find("tool_use", "additional_chat_templates/tool_use.jinja");
  } else {
    state.standard =
        compile(read_file(replacement, kMaxSourceBytes), replacement, state.special_tokens);
  }
  return ChatTemplate(std::make_shared<const State>(std::move(state)));
}

ChatTemplate ChatTemplate::parse(std::string_view source, std::string_view bos_token,
                                 std::string_view eos_token, const fs::path& file) {
  State state;
  if (!bos_token.empty()) state.special_tokens.set("bos_token", Text(bos_token));
  if (!eos_token.empty()) state.special_tokens.set("eos_token", Text(eos_token));
  if (!source.empty()) state.standard = compile(source, file, state.special_tokens);
  return ChatTemplate(std::make_shared<const State>(std::move(state)));
}

bool ChatTemplate::exists() const { return state_->standard.has_value(); }

bool ChatTemplate::mentions(std::string_view text) const {
  const auto has = [&](const std::optional<Variant>& variant) {
    return variant && variant->source.find(text) != std::string::npos;
  };
  return has(state_->standard) || has(state_->for_tools);
}

std::string_view ChatTemplate::special_token(std::string_view name) const {
  const Value* token = state_->special_tokens.find(Text(name));
  return token ? token->as_view() : "";
}

RenderedChat ChatTemplate::render(const ChatInput& input) const {
  return state_->render(input, true);
}

RenderedChat ChatTemplate::render_verbatim(const ChatInput& input) const {
  return state_->render(input, false);
}

}  // namespace treadle
