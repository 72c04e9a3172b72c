// Times the public sampling calls and the engine's output stage on the GPU, in replayed graphs.

#include <cmath>
#include <cstdio>
#include <functional>
#include <string_view>

#include "backend/cuda/output/output_stage.h"
#include "backend/cuda/runtime/launch.cuh"
#include "workload.cuh"

namespace treadle::bench {
namespace {

constexpr int kVocabulary = 201088;
constexpr int kRows = 1024;
constexpr int kBatches[] = {1, 8, 64, 256};

/// Each filter's time, then verification's.
template <Library kLibrary>
std::vector<double> time_line(cudaStream_t stream, const Chains& chains, int batch) {
  std::vector<double> times;
  for (const Filter& filter : kFilters) {
    times.push_back(
        time_sampling<kLibrary>(stream, chains.targets, Input::probabilities, batch, filter));
  }
  times.push_back(time_verifying<kLibrary>(stream, chains, batch));
  return times;
}

template <bool kBesidePeer>
void print_calls(cudaStream_t stream, int vocabulary, float spread) {
  constexpr int kWidth = kBesidePeer ? 20 : 12;
  const Chains chains(kBatches[3], vocabulary, spread, 0.5F);
  std::printf(
      "\nProbabilities, vocabulary %d, logits from N(0, %g^2): microseconds per call%s\n%-6s",
      vocabulary, spread, kBesidePeer ? ", FlashInfer's, ratio" : "", "batch");
  for (const Filter& filter : kFilters) std::printf("%*s", kWidth, filter.name);
  std::printf("%*s\n", kWidth, "verify 4");
  std::vector<double> ratios;
  for (const int batch : kBatches) {
    const std::vector<double> ours = time_line<Library::treadle>(stream, chains, batch);
    std::printf("%-6d", batch);
    if constexpr (kBesidePeer) {
      const std::vector<double> theirs = time_line<Library::flashinfer>(stream, chains, batch);
      for (size_t i = 0; i < ours.size(); ++i) {
        ratios.push_back(theirs[i] / ours[i]);
        std::printf("%8.1f%6.0f%5.1fx", ours[i], theirs[i], ratios.back());
      }
    } else {
      for (const double time : ours) std::printf("%*.1f", kWidth, time);
    }
    std::printf("\n");
  }
  if (ratios.empty()) return;
  double logs = 0;
  for (const double ratio : ratios) logs += std::log(ratio);
  std::printf("Geometric mean %.2fx, least %.2fx\n", std::exp(logs / ratios.size()),
              std::ranges::min(ratios));
}

void print_logits(cudaStream_t stream, Input input, const char* name) {
  const Rows rows(kRows, kVocabulary, 3);
  std::vector<Filter> filters(std::begin(kFilters), std::end(kFilters));
  filters.insert(filters.end(), {{"k, then p", 50, 0.9F}, {"top-k 1000", 1000}, {"none"}});
  std::printf("\n%s logits from N(0, 3^2), vocabulary %d: microseconds per call\n%-6s", name,
              kVocabulary, "batch");
  for (const Filter& filter : filters) std::printf("%12s", filter.name);
  for (const int batch : kBatches) {
    std::printf("\n%-6d", batch);
    for (const Filter& filter : filters) {
      std::printf("%12.1f", time_sampling<Library::treadle>(stream, rows, input, batch, filter));
    }
  }
  std::printf("\n");
}

struct Sweep {
  std::span<const float> weights;
  const float* fresh_logits;
  float* logits;
};

/// Stands in for a forward pass: it evicts all else from the caches, and writes one row of logits.
__global__ void sweep_caches(Sweep sweep) {
  cuda::start_next_kernel();
  cuda::wait_for_inputs();
  const int first = blockIdx.x * blockDim.x + threadIdx.x;
  const int step = gridDim.x * blockDim.x;
  const auto* weights = reinterpret_cast<const float4*>(sweep.weights.data());
  float least = 0;
#pragma unroll 4
  for (int i = first; i < sweep.weights.size() / 4; i += step) least = fminf(least, weights[i].x);
  for (int id = first; id < kVocabulary; id += step) {
    sweep.logits[id] = sweep.fresh_logits[id] + least;
  }
}

/// The mean over several seeds, since a replay repeats its draws. `before` is queued ahead of each
/// step, and its own time is taken off.
double time_stage(cudaStream_t stream, cuda::OutputStage& stage, SamplingParams params, int batch,
                  const std::function<void(int)>& before = {}) {
  const int seeds = batch < 64 ? 24 : 2;
  const int calls = batch < 64 && !before ? kCalls : 8;
  const std::vector<TokenId> history(batch, 1);
  const auto queue = [&](int call) {
    if (before) before(call);
    stage.launch(batch, stream);
  };
  double sum = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    std::vector<SamplingParams> each(batch, params);
    Step step{.tokens = history};
    for (int row = 0; row < batch; ++row) {
      each[row].seed = seed * batch + row;
      step.admissions.push_back({SlotId{row}, &each[row], history, batch});
      step.rows.push_back({.slot = SlotId{row}, .count = 1, .samples = true});
    }
    stage.prepare(step, stream);
    sum += time_in_graph(stream, queue, calls);
    stage.collect();
  }
  return sum / seeds - (before ? time_in_graph(stream, before, calls) : 0);
}

void print_stage(cudaStream_t stream) {
  const std::pair<const char*, SamplingParams> requests[] = {
      {"greedy", {.temperature = 0}},
      {"none", {}},
      {"top-p 0.9", {.top_p = 0.9F}},
      {"k, then p", {.top_k = 50, .top_p = 0.9F}},
      {"penalties", {.presence_penalty = 0.5F, .repetition_penalty = 1.1F}},
      {"5 logprobs", {.logprobs = 5}}};
  const Rows rows(kRows, kVocabulary, 3);
  const auto cursors = make_device_array<Cursor>(kRows);
  cuda::OutputStage stage(
      {}, {.vocabulary = kVocabulary, .slot_count = kRows, .max_step_outputs = kRows},
      {rows.logits.get(), kVocabulary, cursors.get()});
  std::printf("\nOutput stage, vocabulary %d, logits from N(0, 3^2): microseconds per step\n%-6s",
              kVocabulary, "batch");
  for (const auto& [name, params] : requests) std::printf("%12s", name);
  const auto forward = [&](int call) {
    const Sweep sweep{rows.window(rows.probabilities, 0, 128),
                      &rows.logits[(call + 1) * kVocabulary], rows.logits.get()};
    cuda::launch(sweep_caches, {dim3(2 * cuda::device_traits().multiprocessors), 512}, stream,
                 sweep);
  };
  std::printf("\n1 cold");
  for (const auto& [name, params] : requests) {
    std::printf("%12.1f", time_stage(stream, stage, params, 1, forward));
  }
  for (const int batch : {1, 8, 64, 256, kRows}) {
    std::printf("\n%-6d", batch);
    for (const auto& [name, params] : requests) {
      std::printf("%12.1f", time_stage(stream, stage, params, batch));
    }
  }
  std::printf("\n");
}

void print_tables(std::string_view wanted) {
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, 0));
  std::printf("%s\n", device.name);
  const cuda::Stream stream = cuda::make_stream();
  if (wanted != "stage") {
    for (const float spread : {3.F, 0.F, 10.F}) {
      print_calls<kHasPeer>(stream.get(), kVocabulary, spread);
    }
    for (const int vocabulary : {32000, 151936}) print_calls<kHasPeer>(stream.get(), vocabulary, 3);
    print_logits(stream.get(), Input::logits, "Float32");
    print_logits(stream.get(), Input::bf16_logits, "BF16");
  }
  if (wanted != "calls") print_stage(stream.get());
}

}  // namespace
}  // namespace treadle::bench

int main(int count, char** arguments) try {
  const std::string_view wanted = count > 1 ? arguments[1] : "all";
  if (count > 2 || (wanted != "all" && wanted != "calls" && wanted != "stage")) {
    treadle::fail("Usage: sampling_bench [all | calls | stage]");
  }
  treadle::bench::print_tables(wanted);
} catch (const treadle::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
