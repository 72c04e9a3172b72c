// What drafts add to one sequence's step, straight on an executor.

#include <fmt/format.h>

#include "backend/devices.h"
#include "base/integers.h"
#include "benchmarks.h"
#include "families/model.h"
#include "format/hub.h"

namespace treadle::bench {

void verify(const Arguments& arguments) {
  const Device device = resolve_device(arguments.device);
  const ModelSpec spec =
      open_random_model(resolve_model(arguments.model, {.scope = FetchScope::config})).spec;
  const int context = arguments.tokens;
  const auto executor = make_executor(device, spec, {.max_model_len = context + kMaxDrafts + 1});
  const Layout& layout = executor->layout();
  std::vector<PageId> pages(ceil_div(layout.max_model_len, layout.page_size));
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = static_cast<PageId>(i);

  const SamplingParams sampling{.seed = 1};
  const std::vector<TokenId> prompt = random_tokens(context, spec.vocabulary());
  for (int start = 0; start < context; start += layout.max_step_tokens) {
    const int count = std::min(context - start, layout.max_step_tokens);
    Step step{.rows = {{.start = start, .count = count, .pages = pages}},
              .tokens = {prompt.begin() + start, prompt.begin() + start + count}};
    if (start == 0) step.admissions = {{SlotId{}, &sampling, prompt, context}};
    executor->submit(step);
    executor->wait();
  }

  // Every step starts at the same position, with new tokens that go to new experts. The counts
  // take turns, so that a drift in the machine's speed touches them all alike.
  std::array<std::vector<double>, kMaxDrafts + 1> times;
  for (int round = 0; round < 20 * arguments.repeats; ++round) {
    for (int drafts = 0; drafts <= kMaxDrafts; ++drafts) {
      const Row row{
          .start = context, .count = 1 + drafts, .pages = pages, .samples = true, .drafts = drafts};
      const Step step{.rows = {row}, .tokens = random_tokens(row.count, spec.vocabulary())};
      const Stopwatch watch;
      executor->submit(step);
      executor->wait();
      times[drafts].push_back(watch.seconds());
    }
  }

  fmt::print("{}\ndrafts  step ms  plain steps  the engine assumes\n", executor->description());
  for (int drafts = 0; drafts <= kMaxDrafts; ++drafts) {
    fmt::print("{:6}  {:7.3f}  {:11.2f}  {:18.2f}\n", drafts, median(times[drafts]) * 1e3,
               median(times[drafts]) / median(times[0]),
               1 + static_cast<float>(drafts) * estimate_draft_costs(device, spec).verify);
  }
}

}  // namespace treadle::bench
