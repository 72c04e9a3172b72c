#include <iostream>
#include <iterator>
#include <utility>

#include "commands.h"
#include "console.h"

namespace treadle {

int generate(ModelFlags model, const ReplyFlags& reply, const GenerateFlags& flags) {
  const std::string prompt =
      flags.prompt == "-" ? normalize_text(std::string(std::istreambuf_iterator(std::cin), {}))
                          : flags.prompt;
  model.needs_chat_template = reply.system || reply.reasoning_effort;
  Pipeline pipeline = start_console_pipeline(std::move(model));

  if (flags.raw || !pipeline.text.has_chat_template()) {
    auto tokens = pipeline.text.tokenizer().encode(prompt, {.add_special_tokens = true});
    print_reply(pipeline, plain_request(pipeline, std::move(tokens), reply));
  } else {
    const Message message{"user", prompt};
    print_reply(pipeline, chat_request(pipeline, {&message, 1}, reply));
  }
  return 0;
}

}  // namespace treadle
