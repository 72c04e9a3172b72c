// What storing keys and values in 8 bits does to a real model's predictions of a text.

#include <fmt/format.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "backend/devices.h"
#include "base/error.h"
#include "benchmarks.h"
#include "families/model.h"
#include "format/hub.h"
#include "text/tokenizer.h"

namespace treadle::bench {

void cache_error(const Arguments& arguments) {
  const auto folder = resolve_model(arguments.model);
  const ModelSpec spec = open_model(folder).spec;
  std::ostringstream text;
  text << std::ifstream(arguments.file).rdbuf();
  std::vector<TokenId> prompt =
      Tokenizer::load(folder / "tokenizer.json").encode(text.str(), {.add_special_tokens = true});
  if (std::ssize(prompt) < arguments.tokens) fail("the text has only {} tokens", prompt.size());
  prompt.resize(arguments.tokens);

  fmt::print("cache  perplexity  mean |error|  99% |error|  same best token\n");
  std::vector<Logprobs> exact;
  for (const KvType type : {KvType::bf16, KvType::fp8}) {
    Engine engine(
        make_executor(arguments.device, spec,
                      {.max_model_len = arguments.tokens, .max_sequences = 1, .kv_type = type}),
        {});
    const std::vector<Logprobs> scores = run_timed(engine, {.prompt = prompt,
                                                            .sampling = {.logprobs = 1},
                                                            .max_tokens = 0,
                                                            .prompt_logprobs = true})
                                             .prompt_logprobs;
    if (type == KvType::bf16) exact = scores;
    const auto count = static_cast<double>(scores.size());
    std::vector<double> errors;
    double loss = 0, error = 0, same = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
      loss -= scores[i].logprob;
      error += errors.emplace_back(std::abs(scores[i].logprob - exact[i].logprob));
      same += scores[i].top[0].token == exact[i].top[0].token ? 1 : 0;
    }
    fmt::print("{:5}  {:10.3f}  {:12.4f}  {:11.3f}  {:14.1f}%\n",
               type == KvType::bf16 ? "bf16" : "fp8", std::exp(loss / count), error / count,
               quantile(errors, 0.99), 100 * same / count);
  }
}

}  // namespace treadle::bench
