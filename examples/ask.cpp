// Asks the engine for three things at once: a streamed chat, plain text, and a forced choice.
//
// Usage: ask MODEL QUESTION

#include <treadle/llm.h>

#include <iostream>

namespace {

using namespace treadle;

void run(const std::string& model, const std::string& question) {
  Llm llm(model);
  const SamplingParams greedy{.temperature = 0};
  const ChatMessage messages[] = {{"user", question}};
  ReplyStream answer = llm.chat(messages, {.sampling = greedy, .max_tokens = 64});
  ReplyStream counting = llm.generate("1, 2, 3, 4, 5,", {.sampling = greedy, .stop = {"9"}});

  while (const auto stretch = answer.next()) std::cout << stretch->text << std::flush;
  std::cout << '\n' << counting.rest().text << '\n';

  const Llm::Response choice = llm.post("/v1/completions", R"({
    "prompt": "The sky is", "temperature": 0, "structured_outputs": {"choice": [" blue", " cheese"]}
  })");
  std::cout << choice.body << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: ask MODEL QUESTION\n";
    return 2;
  }
  try {
    run(argv[1], argv[2]);
  } catch (const Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
