#include "bench_profile.h"

#include <algorithm>
#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "base/integers.h"

namespace treadle {
namespace {

constexpr int kDecodeSteps = 8;

/// The sequences of a workload, stepped by hand so that no step mixes prefill and decode.
class Batch {
 public:
  Batch(Executor& executor, const Workload& workload, std::mt19937& random)
      : executor_(executor), input_len_(workload.input_len), steps_(decode_steps(workload)) {
    const int pages = ceil_div(input_len_ + steps_, executor.layout().page_size);
    for (int i = 0; i < workload.concurrency; ++i) {
      Sequence& sequence = sequences_.emplace_back(
          Sequence{.slot = SlotId{i},
                   .sampling = workload.sampling,
                   .prompt = random_tokens(input_len_, executor.layout().vocabulary, random)});
      sequence.sampling.seed = random();
      for (int page = 0; page < pages; ++page) sequence.pages.push_back(PageId{i * pages + page});
    }
  }

  static int decode_steps(const Workload& workload) {
    return std::min(workload.output_len - 1, kDecodeSteps);
  }

  void prefill() {
    const auto budget = static_cast<size_t>(executor_.layout().max_step_tokens);
    const int chunk = executor_.layout().state_chunk;
    const int chunked_end = chunk == 0 ? 0 : input_len_ - input_len_ % chunk;
    Step step;
    for (const Sequence& sequence : sequences_) {
      step.admissions.push_back({sequence.slot, &sequence.sampling, sequence.prompt, input_len_});
      for (int start = 0; start < input_len_;) {
        int count = std::min(input_len_ - start, static_cast<int>(budget - step.tokens.size()));
        if (start + count < chunked_end) count -= count % chunk;
        if (count == 0) {
          run(std::exchange(step, {}));
          continue;
        }
        step.rows.push_back({.slot = sequence.slot,
                             .start = start,
                             .count = count,
                             .pages = sequence.pages,
                             .samples = start + count == input_len_,
                             .chunked = std::clamp(chunked_end - start, 0, count)});
        const auto first = sequence.prompt.begin() + start;
        step.tokens.insert(step.tokens.end(), first, first + count);
        start += count;
      }
    }
    if (!step.rows.empty()) run(step);
  }

  void decode() {
    for (int position = input_len_; position < input_len_ + steps_; ++position) {
      Step step{.tokens = std::vector<TokenId>(sequences_.size())};
      for (const Sequence& sequence : sequences_) {
        step.rows.push_back({.slot = sequence.slot,
                             .start = position,
                             .count = 1,
                             .pages = sequence.pages,
                             .continues = true,
                             .samples = true});
      }
      run(step);
    }
  }

 private:
  struct Sequence {
    SlotId slot{};
    SamplingParams sampling;
    std::vector<TokenId> prompt;
    std::vector<PageId> pages;
  };

  void run(const Step& step) {
    executor_.submit(step);
    executor_.wait();
  }

  Executor& executor_;
  int input_len_;
  int steps_;
  std::vector<Sequence> sequences_;
};

/// Prints the kernels, slowest first, and their total, each divided by `repeats`.
void print(std::string_view phase, std::vector<KernelProfile> kernels, int repeats,
           const Workload& workload, const ProfileOutput& output) {
  if (kernels.empty()) fail("this back end does not profile its kernels");
  std::ranges::sort(kernels, std::greater{}, &KernelProfile::seconds);
  KernelProfile total{.name = "total"};
  for (const KernelProfile& kernel : kernels) {
    total.launches += kernel.launches;
    total.seconds += kernel.seconds;
    total.bytes += kernel.bytes;
  }
  kernels.push_back(total);

  if (!output.json) {
    fmt::print("{:<36}{:>11}{:>7}{:>10}{:>11}{:>11}{:>8}{:>10}\n",
               fmt::format("{}, {} x {} tokens", phase, workload.concurrency, workload.input_len),
               "us", "share", "launches", "us/launch", "MB", "GB/s", "of floor");
  }
  for (const KernelProfile& kernel : kernels) {
    const double micros = 1e6 * kernel.seconds / repeats;
    const double launches = static_cast<double>(kernel.launches) / repeats;
    const double bytes = static_cast<double>(kernel.bytes) / repeats;
    const double gb_s = micros > 0 ? 1e-3 * bytes / micros : 0;
    const double floor = output.peak_gb_s ? gb_s / *output.peak_gb_s : 0;
    if (output.json) {
      fmt::print(R"({{"profile":"{}","input_len":{},"concurrency":{},"kernel":{:?},"us":{:.2f},)"
                 R"("launches":{:g},"bytes":{:.0f},"gb_s":{:.1f},"floor_share":{}}})"
                 "\n",
                 phase, workload.input_len, workload.concurrency, kernel.name, micros, launches,
                 bytes, gb_s, output.peak_gb_s ? fmt::format("{:.4f}", floor) : "null");
    } else {
      fmt::print("  {:<34}{:>11.1f}{:>6.1f}%{:>10g}{:>11.2f}{:>11.2f}{:>8.1f}{:>10}\n", kernel.name,
                 micros, 100 * kernel.seconds / total.seconds, launches, micros / launches,
                 1e-6 * bytes, gb_s, output.peak_gb_s ? fmt::format("{:.1f}%", 100 * floor) : "-");
    }
  }
  if (!output.json) fmt::print("\n");
  std::fflush(stdout);
}

}  // namespace

void profile(Executor& executor, const Workload& workload, const ProfileOutput& output,
             std::mt19937& random) {
  Workload small = workload;
  small.concurrency = std::clamp(2 * executor.layout().max_step_tokens / workload.input_len, 1,
                                 workload.concurrency);
  Batch warm_up(executor, small, random);
  warm_up.prefill();
  warm_up.decode();

  Batch batch(executor, workload, random);
  executor.begin_profile();
  batch.prefill();
  print("prefill", executor.end_profile(), 1, workload, output);
  if (const int steps = Batch::decode_steps(workload); steps > 0) {
    executor.begin_profile();
    batch.decode();
    print("decode step", executor.end_profile(), steps, workload, output);
  }
}

}  // namespace treadle
