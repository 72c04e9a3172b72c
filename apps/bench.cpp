#include <algorithm>
#include <cstdio>
#include <functional>
#include <string_view>

#include "base/error.h"
#include "base/integers.h"
#include "bench_profile.h"
#include "bench_workload.h"
#include "commands.h"

namespace treadle {
namespace {

/// Measured on an H100 80GB HBM3.
constexpr double kCudaPeakGbS = 3150;

std::vector<Workload> zip_workloads(const BenchFlags& flags) {
  const size_t count = std::max({flags.input_len.size(), flags.output_len.size(),
                                 flags.concurrency.size(), flags.num_prompts.size()});
  std::vector<Workload> workloads(count, {.sampling = flags.sampling.applied_to({})});
  const auto spread = [&](std::string_view flag, const std::vector<int>& values,
                          int Workload::* field) {
    if (values.size() != 1 && values.size() != count) {
      fail("{} has {} values, where 1 or {} are needed", flag, values.size(), count);
    }
    for (size_t i = 0; i < count; ++i) workloads[i].*field = values[i % values.size()];
  };
  spread("--input-len", flags.input_len, &Workload::input_len);
  spread("--output-len", flags.output_len, &Workload::output_len);
  spread("--concurrency", flags.concurrency, &Workload::concurrency);
  spread("--num-prompts", flags.num_prompts.empty() ? flags.concurrency : flags.num_prompts,
         &Workload::prompts);
  for (const Workload& workload : workloads) {
    if (workload.prompts < workload.concurrency) {
      fail("--num-prompts {} is less than --concurrency {}", workload.prompts,
           workload.concurrency);
    }
  }
  return workloads;
}

void require_fit(const Workload& workload, const Layout& layout) {
  const int64_t length = int64_t{workload.input_len} + workload.output_len;
  if (length > layout.max_model_len) {
    fail("{} tokens in and {} out exceed the context of {}", workload.input_len,
         workload.output_len, layout.max_model_len);
  }
  if (workload.concurrency > layout.max_sequences) {
    fail("--concurrency {} exceeds --max-num-seqs {}", workload.concurrency, layout.max_sequences);
  }
  if (workload.concurrency * ceil_div(length, layout.page_size) > layout.page_count) {
    fail("{} sequences of {} tokens do not fit the cache", workload.concurrency, length);
  }
}

/// Each figure's median over the runs, after a warm-up.
Rates median_rates(Pipeline& pipeline, const Workload& workload, int runs, std::mt19937& random) {
  Workload warm_up = workload;
  warm_up.prompts = workload.concurrency;
  measure(pipeline, warm_up, random);

  std::vector<Rates> all(runs);
  for (Rates& rates : all) rates = measure(pipeline, workload, random);
  const auto middle = [&](auto figure) {
    std::vector<double> values(runs);
    std::ranges::transform(all, values.begin(), figure);
    return median(std::move(values));
  };
  Rates result{.prefill_tok_s = middle(&Rates::prefill_tok_s),
               .output_tok_s = middle(&Rates::output_tok_s),
               .ttft_ms = middle(&Rates::ttft_ms)};
  if (all.front().decode) {
    result.decode = {.tok_s = middle([](const Rates& rates) { return rates.decode->tok_s; }),
                     .gb_s = middle([](const Rates& rates) { return rates.decode->gb_s; }),
                     .distinct_experts =
                         middle([](const Rates& rates) { return rates.decode->distinct_experts; })};
  }
  return result;
}

struct Column {
  std::string_view name;
  std::optional<double> value;
  int decimals = 0;
};

std::vector<Column> columns(const Workload& workload, const Rates& rates) {
  const auto decode = [&](double DecodeRates::* figure) -> std::optional<double> {
    if (!rates.decode || *rates.decode.*figure == 0) return std::nullopt;
    return *rates.decode.*figure;
  };
  return {{"input_len", workload.input_len},
          {"output_len", workload.output_len},
          {"concurrency", workload.concurrency},
          {"num_prompts", workload.prompts},
          {"prefill_tok_s", rates.prefill_tok_s, 1},
          {"decode_tok_s", decode(&DecodeRates::tok_s), 1},
          {"output_tok_s", rates.output_tok_s, 1},
          {"ttft_ms", rates.ttft_ms, 2},
          {"decode_gb_s", decode(&DecodeRates::gb_s), 1},
          {"distinct_experts", decode(&DecodeRates::distinct_experts), 2}};
}

size_t width(const Column& column) { return std::max<size_t>(column.name.size(), 9) + 1; }

void print_heading() {
  for (const Column& column : columns({}, {})) fmt::print("{:>{}}", column.name, width(column));
  fmt::print("\n");
}

void print_row(const std::vector<Column>& row, bool json) {
  for (const Column& column : row) {
    const std::string absent = json ? "null" : "-";
    const std::string value =
        column.value ? fmt::format("{:.{}f}", *column.value, column.decimals) : absent;
    if (json) {
      fmt::print(R"({}"{}":{})", &column == row.data() ? '{' : ',', column.name, value);
    } else {
      fmt::print("{:>{}}", value, width(column));
    }
  }
  fmt::print("{}\n", json ? "}" : "");
  std::fflush(stdout);
}

}  // namespace

int bench(ModelFlags model, const BenchFlags& flags) {
  const std::vector<Workload> workloads = zip_workloads(flags);
  if (model.executor.max_sequences == 0) {
    model.executor.max_sequences = std::ranges::max(flags.concurrency);
  }
  LoadedModel loaded = load_model(model);
  for (const Workload& workload : workloads) require_fit(workload, loaded.executor->layout());

  std::mt19937 random(1);
  if (flags.profile) {
    ProfileOutput output{.json = flags.json, .peak_gb_s = flags.peak_gb_s};
    if (!output.peak_gb_s && loaded.device == Device::cuda) output.peak_gb_s = kCudaPeakGbS;
    for (const Workload& workload : workloads) profile(*loaded.executor, workload, output, random);
  }
  if (flags.runs == 0) return 0;

  Pipeline pipeline = start_pipeline(std::move(loaded));
  if (!flags.json) print_heading();
  for (const Workload& workload : workloads) {
    print_row(columns(workload, median_rates(pipeline, workload, flags.runs, random)), flags.json);
  }
  return 0;
}

}  // namespace treadle
