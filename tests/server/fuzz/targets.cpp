#include "server/fuzz/targets.h"

#include <simdjson.h>

#include <atomic>
#include <map>
#include <mutex>
#include <semaphore>
#include <stdexcept>

#include "families/model.h"
#include "format/safetensors.h"
#include "server/api.h"
#include "server/fuzz/families.h"
#include "server/text_model.h"
#include "support/test_executor.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/json.h"

namespace treadle::test {
namespace {

/// Not an Error, so that nothing takes it for a refusal.
void check(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error(property);
}

/// The input before the first `separator`, and the rest.
std::pair<std::string, std::string> split(std::string_view input, char separator = '\n') {
  const size_t end = std::min(input.find(separator), input.size());
  return {std::string(input.substr(0, end)),
          std::string(input.substr(std::min(end + 1, input.size())))};
}

bool accepts(const auto& parse) {
  try {
    parse();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// A header and then the data, or an empty line and then the whole file. A tensor that is given out
/// can be read to its end.
bool fuzz_safetensors(std::string_view input) {
  auto [header, file] = split(input);
  const uint64_t length = header.size();
  if (length > 0) file = std::string(reinterpret_cast<const char*>(&length), 8) + header + file;
  const Folder folder{{"model.safetensors", file}};
  Tensor tensor;
  if (!accepts([&] { tensor = open_safetensors(folder.path)->get({"a", {2, 2}}); })) return false;
  check(tensor.to_floats().size() == 4, "a tensor has the shape that was asked for");
  return true;
}

/// The header of a file, whose data is zeros. A model that is given out can be read.
bool fuzz_gguf(std::string_view input) {
  const Folder folder{{"m.gguf", std::string(input)}};
  std::filesystem::resize_file(folder.path / "m.gguf", input.size() + (1 << 17));
  Model model;
  if (!accepts([&] { model = open_model(folder.path / "m.gguf"); })) return false;
  std::vector<Matrix> matrices{model.spec.embedding, model.spec.head};
  if (const auto* attention = std::get_if<AttentionBlock>(&model.spec.blocks.front())) {
    matrices.insert(matrices.end(), {attention->key.weight, attention->output.weight});
  }
  for (const Matrix& matrix : matrices) {
    std::vector<float> row(matrix.columns);
    dequantize(matrix, matrix.rows - 1, row);
  }
  return !model.text || accepts([&] { Tokenizer::parse(model.text->tokenizer_json).encode("ab"); });
}

/// A text and then a tokenizer.json. Ids are in range, and a byte vocabulary loses nothing.
bool fuzz_tokenizer(std::string_view input) {
  static const TextModel bytes = make_text_model();
  const auto [text, json] = split(input);
  if (simdjson::validate_utf8(text)) {
    const TextRange all{0, text.size(), true};
    const auto tokens = bytes.tokenizer().encode(text, {.plain = {&all, 1}});
    check(decode(bytes.tokenizer(), tokens) == text, "text survives the round trip");
    check(tokens.size() == text.size(), "literal text has no control token and no chat tag");
  }
  return accepts([&] {
    const Tokenizer tokenizer = Tokenizer::load(Folder{{"t.json", json}}.path / "t.json");
    const auto tokens = tokenizer.encode(text, {.add_special_tokens = true});
    for (const TokenId token : tokens) check(token >= 0 && token < tokenizer.size(), "ids fit");
    check(simdjson::validate_utf8(decode(tokenizer, tokens)), "decoded text is UTF-8");
  });
}

/// Variables in JSON and then a template. What came from the request is marked in order.
bool fuzz_jinja(std::string_view input) {
  const auto [json, source] = split(input);
  return accepts([&] {
    const jinja::Value variables = jinja::parse_json(json, jinja::Origin::request);
    const jinja::Text text =
        jinja::render(jinja::parse(source),
                      variables.is(jinja::Type::dict) ? variables.as_dict() : jinja::Dict());
    size_t last = 0;
    for (const TextRange& range : text.request_ranges()) {
      check(last <= range.begin && range.begin <= range.end && range.end <= text.size(),
            "ranges lie in order");
      last = range.end;
    }
  });
}

void check_json(std::string_view text) {
  simdjson::dom::parser parser;
  check(!parser.parse(text.data(), text.size()).error(), "a reply is JSON: " + std::string(text));
}

/// The tokens that a scripted server generates, followed by the end token.
class Script {
 public:
  void set_tokens(std::vector<TokenId> tokens) {
    const std::scoped_lock lock(mutex_);
    tokens_ = std::move(tokens);
    ignored_mask = false;
  }

  void attach_to(TestExecutorOptions& options) {
    options.script = [this](std::span<const TokenId> context, int prompt_length) {
      const std::scoped_lock lock(mutex_);
      const size_t index = context.size() - prompt_length;
      return index < tokens_.size() ? tokens_[index] : kEnd;
    };
    options.before_step = [this](const Step& step) {
      if (!step.masks.empty()) ignored_mask = true;
    };
  }

  /// The request had a grammar, which the script may have violated.
  std::atomic<bool> ignored_mask = false;

 private:
  std::mutex mutex_;
  std::vector<TokenId> tokens_;
};

struct FamilyServer {
  FamilyServer(const Family& family, bool is_scripted)
      : pipeline{make_family_model(family), {.seed = 1}, make_engine(is_scripted)} {
    check(pipeline.text.reply_format().calls == family.calls, "the reply format is detected");
  }

  Engine make_engine(bool is_scripted) {
    TestExecutorOptions options{
        .vocabulary = kTestVocabulary + static_cast<int>(std::size(kFamilyMarkers)),
        .max_model_len = 256};
    if (is_scripted) script.attach_to(options);
    return {std::make_unique<TestExecutor>(options), {}};
  }

  Script script;
  Pipeline pipeline;
  Api api{pipeline, {"m"}, Access({}, {}, true)};
};

/// An unknown `family_name` selects `tagged_json`.
FamilyServer& get_server(std::string_view family_name, bool is_scripted) {
  static std::map<std::pair<const Family*, bool>, FamilyServer> servers;
  const Family* family = std::ranges::find(kFamilies, family_name, &Family::name);
  if (family == std::end(kFamilies)) return get_server("tagged_json", is_scripted);
  return servers.try_emplace({family, is_scripted}, *family, is_scripted).first->second;
}

/// A line `PATH [FAMILY [REPLY]]` and then a body. Without REPLY the hash model generates the
/// tokens. The answer is JSON, or events of JSON, and the client's fault if any.
bool fuzz_request(std::string_view input) {
  auto [header, body] = split(input);
  const auto [path, options] = split(header, ' ');
  const auto [family_name, reply] = split(options, ' ');
  auto& [script, pipeline, api] = get_server(family_name, !reply.empty());
  script.set_tokens(encode_bytes(pipeline.text.tokenizer(), reply));
  const HttpRequest request{.method = "POST", .path = path, .body = body};
  std::counting_semaphore<> news(0);
  std::optional<HttpResponse> response = api.screen(request);
  if (!response) response = api.handle(request, [&] { news.release(); });
  if (response->deferred) response = std::exchange(response->deferred, {})();
  while (response->writer && !response->writer->advance(*response)) news.acquire();
  response->writer.reset();

  std::string_view text = response->body;
  check(response->status < 500 || script.ignored_mask, std::string(text));
  if (!response->event_stream) check_json(text);
  while (response->event_stream && !text.empty() && text != "data: [DONE]\n\n") {
    const size_t begin = text.find("data: ") + 6, end = text.find("\n\n");
    check_json(text.substr(begin, end - begin));
    text.remove_prefix(end + 2);
  }
  return response->status == 200;
}

/// A line of prompt and then a reply. In every format the deltas are whole characters, arguments
/// follow a call, and the grouping of tokens changes nothing.
bool fuzz_reply(std::string_view input) {
  using Kind = ReplyDelta::Kind;
  static const TextModel model = make_family_model(kFamilies[0]);
  const auto [prompt_bytes, reply_bytes] = split(input);
  const std::vector<TokenId> prompt = encode_bytes(model.tokenizer(), prompt_bytes);
  const std::vector<TokenId> tokens = encode_bytes(model.tokenizer(), reply_bytes);
  for (const Family& family : kFamilies) {
    const auto parse = [&](size_t group) {
      const auto parser = ReplyParser::create({family.calls, true}, model.tokenizer(),
                                              {.prompt = prompt, .tools = true});
      Reply reply;
      const auto add = [&](std::vector<ReplyDelta> deltas) {
        for (ReplyDelta& delta : deltas) {
          check(!delta.text.empty() && simdjson::validate_utf8(delta.text), "a delta is UTF-8");
          const Kind last = reply.deltas.empty() ? Kind::content : reply.deltas.back().kind;
          check(delta.kind != Kind::arguments || last == Kind::call || last == Kind::arguments,
                "arguments follow their call");
          reply.append(std::move(delta));
        }
      };
      for (size_t i = 0; i < tokens.size(); i += group) {
        add(parser->push(std::span(tokens).subspan(i, std::min(group, tokens.size() - i))));
      }
      add(parser->finish());
      return reply.deltas;
    };
    check(parse(1) == parse(7), "grouping changes nothing");
  }
  return true;
}

}  // namespace

bool fuzz(std::string_view target, std::string_view input) {
  static const std::map<std::string_view, bool (*)(std::string_view)> targets = {
      {"safetensors", fuzz_safetensors}, {"gguf", fuzz_gguf},
      {"tokenizer", fuzz_tokenizer},     {"jinja", fuzz_jinja},
      {"request", fuzz_request},         {"reply", fuzz_reply}};
  return targets.at(target)(input);
}

}  // namespace treadle::test
