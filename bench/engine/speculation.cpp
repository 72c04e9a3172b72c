// One user's decode speed on real text: plain, with lookup drafts, with a draft model, with both.

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <optional>

#include "backend/devices.h"
#include "base/error.h"
#include "benchmarks.h"
#include "families/model.h"
#include "format/hub.h"
#include "text/chat_template.h"

namespace treadle::bench {
namespace {

struct Task {
  const char* name;
  float temperature;
  const char* message;
};

constexpr Task kTasks[] = {
    {"edit code", 0,
     R"(Rewrite this Python code with the variable `total` renamed to `amount`. Change nothing else.

```python
def invoice_summary(orders, tax_rate, discounts):
    """Return the billed lines and the sum that the customer owes."""
    lines = []
    total = 0.0
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.unit_price * order.quantity
        if order.code in discounts:
            price -= price * discounts[order.code]
        lines.append(f"{order.name}: {price:.2f}")
        total += price
    if total > 500:
        lines.append("Shipping is free on large orders.")
    else:
        lines.append("Shipping: 12.50")
        total += 12.5
    return lines, round(total * (1 + tax_rate), 2)
```)"},
    {"fix spelling", 0,
     R"(Correct the spelling mistakes in this text, and keep every other word as it is.

The old mill stood at the bend of the river for nearly two hundred years. Every morning the miller opened the gate, and the wheel began to turn with a sound that could be herd across the valley. Farmers brought their grain in carts and waited in the yard, where they traded news about the wether and the price of seed. When the railway came, flour from the city was cheaper, and fewer carts arrived each autumn. The last miller closed the doors in the spring of a very wet year. Today the bilding is a museum, and children who visit can still grind a handful of wheat between the two great stones.)"},
    {"chat, greedy", 0, "Why do the seasons change, and how would life differ if they did not?"},
    {"chat, sampled", 0.8F, "Tell me a story about a lighthouse keeper who finds a strange map."},
};

std::vector<TokenId> prompt_for(const Task& task, const ChatTemplate& chat,
                                const Tokenizer& tokenizer) {
  const auto messages =
      nlohmann::ordered_json::array({{{"role", "user"}, {"content", task.message}}});
  const RenderedChat rendered = chat.render({.messages = &messages});
  return tokenizer.encode(rendered.text, {.plain = rendered.plain});
}

struct Measurement {
  std::vector<TokenId> tokens;
  double speed = 0;  ///< The best of the repeats, in tokens a second.
  int64_t steps = 0, drafted = 0, accepted = 0;
};

Measurement measure(Engine& engine, const Request& request, int repeats) {
  Measurement result;
  for (int i = 0; i < repeats; ++i) {
    const EngineStats before = engine.stats();
    const TimedReply reply = run_timed(engine, request);
    const EngineStats after = engine.stats();
    const double speed = static_cast<double>(reply.tokens.size() - 1) / reply.decode_seconds;
    result = {reply.tokens, std::max(result.speed, speed), after.steps - before.steps,
              after.drafted_tokens - before.drafted_tokens,
              after.accepted_tokens - before.accepted_tokens};
  }
  return result;
}

}  // namespace

void speculation(const Arguments& arguments) {
  const Device device = resolve_device(arguments.device);
  const auto folder = resolve_model(arguments.model);
  const Model model = open_model(folder);
  const Tokenizer tokenizer = Tokenizer::load(folder / "tokenizer.json");
  const ChatTemplate chat = ChatTemplate::load(folder);
  const ExecutorOptions options{
      .max_model_len = 512 + arguments.tokens, .max_sequences = 1, .token_count = tokenizer.size()};

  fmt::print("drafts  task           tokens  steps  drafted  accepted  tokens/s  speed-up\n");
  std::vector<Measurement> plain;
  for (const std::string_view mode : {"none", "lookup", "model", "both"}) {
    std::optional<ModelSpec> draft;
    std::unique_ptr<Executor> draft_executor;
    if (mode == "model" || mode == "both") {
      if (arguments.draft_model.empty()) break;
      draft = open_model(resolve_model(arguments.draft_model)).spec;
      draft_executor = make_executor(device, *draft, draft_executor_options(options));
    }
    // No prefix cache: the draft model's pass over the prompt must count every time.
    Engine engine(
        make_executor(device, model.spec, options),
        {.prefix_caching = false,
         .lookup_speculation = mode == "lookup" || mode == "both",
         .draft_costs = estimate_draft_costs(device, model.spec, draft ? &*draft : nullptr)},
        std::move(draft_executor));

    for (size_t i = 0; i < std::size(kTasks); ++i) {
      const Request request{.prompt = prompt_for(kTasks[i], chat, tokenizer),
                            .sampling = {.temperature = kTasks[i].temperature,
                                         .seed = 1,
                                         .stop_tokens = model.end_tokens},
                            .max_tokens = arguments.tokens};
      const Measurement run = measure(engine, request, arguments.repeats);
      if (mode == "none") plain.push_back(run);
      if (run.tokens != plain[i].tokens) fail("{} drafts changed the text", mode);
      fmt::print("{:6}  {:13}  {:6}  {:5}  {:7}  {:7.0f}%  {:8.1f}  {:7.2f}x\n", mode,
                 kTasks[i].name, run.tokens.size(), run.steps, run.drafted,
                 100.0 * run.accepted / std::max<int64_t>(run.drafted, 1), run.speed,
                 run.speed / plain[i].speed);
      std::fflush(stdout);
    }
  }
}

}  // namespace treadle::bench
