#include "server/tokenize.h"

#include "server/json_writer.h"
#include "server/openai_logprobs.h"
#include "text/detokenizer.h"

namespace treadle {

std::string tokenize(Json& body, const ServedModel& model) {
  const Fields fields(body);
  model.name_in(fields);
  const Tokenizer& tokenizer = model.text.tokenizer();
  const bool add_special_tokens = fields.get<bool>("add_special_tokens").value_or(true);
  const std::vector<TokenId> tokens =
      fields.find("messages")
          ? read_chat_prompt(body, model)
          : tokenizer.encode(fields.text("prompt"),
                             {.add_special_tokens = add_special_tokens, .limit = kMaxTokenIds});

  std::string reply;
  JsonWriter json(reply);
  json.object([&] {
    json.field("count", tokens.size());
    json.field("max_model_len", model.context);
    json.field("tokens", std::span(tokens));
    json.key("token_strs");
    if (!fields.get<bool>("return_token_strs").value_or(false)) return json.value(nullptr);
    json.array([&] {
      for (const TokenId token : tokens) json.value(token_name(tokenizer, token));
    });
  });
  return reply;
}

std::string detokenize(Json& body, const ServedModel& model) {
  const Fields fields(body);
  model.name_in(fields);
  const Tokenizer& tokenizer = model.text.tokenizer();
  const std::vector<TokenId> tokens = read_tokens(fields.at("tokens"), "tokens", tokenizer);
  check_decoded_size({&tokens, 1}, "tokens", tokenizer);
  std::string reply;
  JsonWriter json(reply);
  json.object([&] { json.field("prompt", decode(tokenizer, tokens)); });
  return reply;
}

}  // namespace treadle
