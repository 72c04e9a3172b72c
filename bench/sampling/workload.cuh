#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backend/cuda/runtime/device.h"
#include "exec/sampling/maths.h"
#include "flashinfer.h"
#include "treadle/sampling.h"

/// Inputs and timing for the sampling benchmark.
namespace treadle::bench {

using cuda::check;
using cuda::DeviceArray;
using cuda::make_device_array;

/// Makes one row per block. Row r has logits `spread` * N(0, 1), from stream r + r / `skip`, to
/// which `blur` * N(0, 1) is added; the probabilities are their softmax.
__global__ void fill_rows(float* logits, Bf16* halves, float* probabilities, int vocabulary,
                          float spread, float blur, int skip) {
  const sampling::Noise shared(1, blockIdx.x + blockIdx.x / skip);
  const sampling::Noise own(2, blockIdx.x);
  const int64_t first = int64_t{blockIdx.x} * vocabulary;
  __shared__ double total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  double sum = 0;
  for (int id = threadIdx.x; id < vocabulary; id += blockDim.x) {
    const float logit =
        spread * normcdfinvf(shared.uniform(id)) + blur * normcdfinvf(own.uniform(id));
    logits[first + id] = logit;
    halves[first + id] = Bf16::from(logit);
    sum += exp(double{logit});
  }
  atomicAdd(&total, sum);
  __syncthreads();
  for (int id = threadIdx.x; id < vocabulary; id += blockDim.x) {
    probabilities[first + id] = exp(double{logits[first + id]}) / total;
  }
}

/// Random rows, in each form that a call takes.
struct Rows {
  Rows(int count, int vocabulary, float spread, float blur = 0, int skip = INT_MAX)
      : count(count),
        vocabulary(vocabulary),
        logits(make_device_array<float>(size_t{1} * count * vocabulary)),
        halves(make_device_array<Bf16>(size_t{1} * count * vocabulary)),
        probabilities(make_device_array<float>(size_t{1} * count * vocabulary)) {
    fill_rows<<<count, 1024>>>(logits.get(), halves.get(), probabilities.get(), vocabulary, spread,
                               blur, skip);
    check(cudaDeviceSynchronize());
  }

  /// The rows of one call. Consecutive calls take consecutive windows.
  template <class T>
  std::span<T> window(const DeviceArray<T>& array, int call, size_t rows) const {
    return {&array[call % (count / rows) * rows * vocabulary], rows * vocabulary};
  }

  int count;
  int vocabulary;
  DeviceArray<float> logits;
  DeviceArray<Bf16> halves;
  DeviceArray<float> probabilities;
};

template <class T>
DeviceArray<T> filled(size_t count, T value) {
  auto array = make_device_array<T>(count);
  const std::vector values(count, value);
  check(cudaMemcpy(array.get(), values.data(), count * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
  return array;
}

inline constexpr int kCalls = 32;

/// Microseconds per call: the median over replays of a graph of `queue(0)` to `queue(calls - 1)`.
double time_in_graph(cudaStream_t stream, const auto& queue, int calls = kCalls) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int call = 0; call < calls; ++call) queue(call);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&runnable, graph));
  const cuda::Event begin = cuda::make_event(cudaEventDefault);
  const cuda::Event end = cuda::make_event(cudaEventDefault);
  std::vector<float> milliseconds(3);
  for (float& elapsed : milliseconds) {
    check(cudaGraphLaunch(runnable, stream));  // Warms up, and hides the next one's launch.
    check(cudaEventRecord(begin.get(), stream));
    check(cudaGraphLaunch(runnable, stream));
    check(cudaEventRecord(end.get(), stream));
    check(cudaStreamSynchronize(stream));
    check(cudaEventElapsedTime(&elapsed, begin.get(), end.get()));
  }
  check(cudaGraphExecDestroy(runnable));
  check(cudaGraphDestroy(graph));
  std::ranges::sort(milliseconds);
  return 1000.0 * milliseconds[1] / calls;
}

struct Filter {
  const char* name;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  bool joint = false;
};

inline constexpr Filter kFilters[] = {{"top-k 50", 50},
                                      {"top-p 0.9", 0, 0.9F},
                                      {"min-p 0.05", 0, 1, 0.05F},
                                      {"joint k, p", 50, 0.9F, 0, true}};

enum class Library { treadle, flashinfer };

#ifdef TREADLE_FLASHINFER
inline constexpr bool kHasPeer = true;
#else
inline constexpr bool kHasPeer = false;
#endif

enum class Input { probabilities, logits, bf16_logits };

template <Library kLibrary>
double time_sampling(cudaStream_t stream, const Rows& rows, Input input, size_t batch,
                     const Filter& filter) {
  const SamplingPlan plan(Device::cuda, batch, rows.vocabulary);
  const auto workspace = make_device_array<std::byte>(plan.workspace_bytes());
  const auto ids = make_device_array<TokenId>(batch);
  const auto valid = make_device_array<uint8_t>(batch);
  const auto top_k = filled(batch, filter.top_k);
  const auto top_p = filled(batch, filter.top_p);
  const auto min_p = filled(batch, filter.min_p);
  SampleCall call{.min_p = {min_p.get(), filter.min_p > 0 ? batch : 0},
                  .top_k = {top_k.get(), filter.top_k > 0 ? batch : 0},
                  .top_p = {top_p.get(), filter.top_p < 1 ? batch : 0},
                  .joint = filter.joint,
                  .ids = {ids.get(), batch},
                  .valid = {valid.get(), batch}};
  return time_in_graph(stream, [&](int i) {
    if (input == Input::probabilities) {
      call.probabilities = rows.window(rows.probabilities, i, batch);
    }
    if (input == Input::logits) call.logits = rows.window(rows.logits, i, batch);
    if (input == Input::bf16_logits) call.bf16_logits = rows.window(rows.halves, i, batch);
    call.seeding.seed = i;
    if constexpr (kLibrary == Library::flashinfer) {
      check(flashinfer_sample(call, filter.top_k, rows.vocabulary, stream));
    } else {
      plan.sample(call, {workspace.get(), plan.workspace_bytes()}, stream);
    }
  });
}

/// Targets, drafts whose logits are the targets' plus noise, and tokens drawn from the drafts.
struct Chains {
  static constexpr int kDrafts = 4;

  Chains(int count, int vocabulary, float spread, float blur)
      : count(count),
        targets(count * (kDrafts + 1), vocabulary, spread),
        drafts(count * kDrafts, vocabulary, spread, blur, kDrafts),
        draft_ids(make_device_array<TokenId>(drafts.count)) {
    const SamplingPlan plan(Device::cuda, drafts.count, vocabulary);
    const auto workspace = make_device_array<std::byte>(plan.workspace_bytes());
    plan.sample({.probabilities = drafts.window(drafts.probabilities, 0, drafts.count),
                 .seeding = {.seed = 99},
                 .ids = {draft_ids.get(), static_cast<size_t>(drafts.count)}},
                {workspace.get(), plan.workspace_bytes()});
    check(cudaDeviceSynchronize());
  }

  /// Has no outputs.
  VerifyCall window(int call, size_t batch) const {
    return {kDrafts,
            {&draft_ids[call % (count / batch) * batch * kDrafts], batch * kDrafts},
            drafts.window(drafts.probabilities, call, batch * kDrafts),
            targets.window(targets.probabilities, call, batch * (kDrafts + 1)),
            {.seed = static_cast<uint64_t>(call)}};
  }

  int count;
  Rows targets;
  Rows drafts;
  DeviceArray<TokenId> draft_ids;
};

template <Library kLibrary>
double time_verifying(cudaStream_t stream, const Chains& chains, size_t batch) {
  const SamplingPlan plan(Device::cuda, batch, chains.targets.vocabulary);
  const auto workspace = make_device_array<std::byte>(plan.workspace_bytes());
  const auto ids = make_device_array<TokenId>(batch * (Chains::kDrafts + 1));
  const auto emitted = make_device_array<int32_t>(batch);
  const auto accepted = make_device_array<int32_t>(batch);
  return time_in_graph(stream, [&](int i) {
    VerifyCall call = chains.window(i, batch);
    call.ids = {ids.get(), batch * (Chains::kDrafts + 1)};
    call.emitted = {emitted.get(), batch};
    call.accepted = {accepted.get(), batch};
    if constexpr (kLibrary == Library::flashinfer) {
      check(flashinfer_verify(call, chains.targets.vocabulary, stream));
    } else {
      plan.verify(call, {workspace.get(), plan.workspace_bytes()}, stream);
    }
  });
}

}  // namespace treadle::bench
