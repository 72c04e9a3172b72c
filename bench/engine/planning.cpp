// The scheduler against a device that takes no time, laid out as gpt-oss is on a GPU.

#include <fmt/format.h>

#include <deque>

#include "benchmarks.h"
#include "schedule/lookup_drafter.h"
#include "schedule/scheduler.h"

namespace treadle::bench {
namespace {

constexpr int kVocabulary = 201'088;
constexpr int kSequences = 1024;

class Simulation {
 public:
  explicit Simulation(int length)
      : scheduler_({.vocabulary = kVocabulary,
                    .max_model_len = length,
                    .page_size = 64,
                    .page_count = kSequences * (length / 64 + 6),
                    .slot_count = 2 * kSequences,
                    .ring_bytes = 1,
                    .ring_rewind = 80,
                    .max_sequences = kSequences,
                    .max_step_tokens = 8192,
                    .max_step_outputs = kSequences},
                   {.reserve_tokens = EngineOptions().reserve_tokens,
                    .drafters = {&drafter_},
                    .verify_cost = 0.04F}) {}

  void add(int count, int prompt_length, int max_tokens) {
    for (int i = 0; i < count; ++i) {
      Request request{.prompt = random_tokens(prompt_length, kVocabulary),
                      .max_tokens = max_tokens};
      const Stopwatch watch;
      scheduler_.add(RequestId{next_id_++}, make_group(std::move(request)), i);
      seconds += watch.seconds();
    }
  }

  /// Keeps two steps in flight until all requests are done.
  void run(int running) {
    do {
      for (Stopwatch watch; const Step* step = scheduler_.plan(); watch = {}) {
        const double time = watch.seconds();
        seconds += time;
        if (std::ssize(step->rows) == running && std::ssize(step->tokens) == running) {
          plans.push_back(time);
        }
        queue_.push_back(outcomes(*step));
      }
    } while (retire(running));
  }

  double seconds = 0;  ///< In the scheduler, for any reason.
  /// Of the steps in which every running sequence decodes.
  std::vector<double> plans, retires;

 private:
  static std::vector<RowResult> outcomes(const Step& step) {
    std::vector<RowResult> rows;
    int outputs = 0;
    for (const Row& row : step.rows) {
      rows.push_back({.first_output = outputs, .count = row.samples ? 1 : 0});
      outputs += row.output_count();
    }
    return rows;
  }

  bool retire(int running) {
    if (queue_.empty()) return false;
    const std::vector<TokenId> tokens = random_tokens(kSequences, kVocabulary);
    const Stopwatch watch;
    scheduler_.retire({.rows = queue_.front(), .tokens = tokens});
    scheduler_.deliveries().clear();
    const double time = watch.seconds();
    seconds += time;
    if (std::ssize(queue_.front()) == running) retires.push_back(time);
    queue_.pop_front();
    return true;
  }

  LookupDrafter drafter_;
  Scheduler scheduler_;
  uint64_t next_id_ = 0;
  std::deque<std::vector<RowResult>> queue_;
};

}  // namespace

void planning(const Arguments& arguments) {
  constexpr int kOutput = 1024;
  fmt::print("running  plan, median us  plan, 99% us  retire, median us\n");
  for (const int running : {1, 64, 128, kSequences}) {
    Simulation simulation(arguments.tokens + kOutput + arguments.tokens / 4);
    simulation.add(running, arguments.tokens, kOutput + arguments.tokens / 4);
    simulation.run(running);
    fmt::print("{:7}  {:15.1f}  {:12.1f}  {:17.1f}\n", running, median(simulation.plans) * 1e6,
               quantile(simulation.plans, 0.99) * 1e6, median(simulation.retires) * 1e6);
  }

  fmt::print("\n queued  us a request (256 tokens in, 32 out)\n");
  // Both run as many requests in all, so that as many find the cache full and must evict.
  constexpr int kRequests = 80'000;
  for (const int queued : {kRequests / 10, kRequests}) {
    std::vector<double> times;
    for (int i = 0; i < arguments.repeats; ++i) {
      Simulation simulation(512);
      for (int added = 0; added < kRequests; added += queued) {
        simulation.add(queued, 256, 32);
        simulation.run(kSequences);
      }
      times.push_back(simulation.seconds / kRequests);
    }
    fmt::print("{:7}  {:.1f}\n", queued, median(times) * 1e6);
  }
}

}  // namespace treadle::bench
