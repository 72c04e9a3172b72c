#include "backend/cuda/sampling/calls.h"

#include "backend/cuda/sampling/score_row.cuh"
#include "backend/cuda/sampling/summarise.cuh"
#include "exec/sampling/calls.h"

namespace treadle::cuda {
namespace {

using namespace sampling;

template <class Call>
struct Params {
  Call call;
  int vocabulary;
  TileSummary* summaries;  // [batch, tiles]

  __device__ int tiles() const { return tile_count(vocabulary); }
  __device__ TileSummary* row_summaries() const { return summaries + blockIdx.y * tiles(); }
};

enum class Input { logits, bf16_logits, probabilities };

template <Input kInput>
__device__ auto row_scores(const Params<SampleCall>& params) {
  const SampleCall& call = params.call;
  const int64_t first = int64_t{blockIdx.y} * params.vocabulary;
  if constexpr (kInput == Input::bf16_logits) {
    return StoredScores<Bf16>{call.bf16_logits.data() + first, params.vocabulary};
  } else {
    const auto& all = kInput == Input::logits ? call.logits : call.probabilities;
    return FloatScores{all.data() + first, params.vocabulary};
  }
}

/// Lets the compiler see which kind of weight it is.
template <Input kInput>
__device__ Weigher weigher_of(const Policy& policy) {
  return {kInput == Input::probabilities, policy.weigher.scale};
}

// The first kernel of a call lets the second start only once the call's inputs are there, so the
// second may read those, though not the summaries, before it waits.

template <Input kInput>
__global__ void __launch_bounds__(kSummariseThreads) summarise_rows(Params<SampleCall> params) {
  wait_for_inputs();
  start_next_kernel();
  summarise(row_scores<kInput>(params), weigher_of<kInput>(row_policy(params.call, blockIdx.y)),
            params.row_summaries());
}

template <Input kInput>
__global__ void __launch_bounds__(kRowThreads, 2) sample_rows(Params<SampleCall> params) {
  __shared__ RowMemory memory;
  const Policy policy = row_policy(params.call, blockIdx.y);
  const Noise noise = row_noise(params.call.seeding, blockIdx.y);
  const Team team(may_sweep(policy));
  start_next_kernel();
  wait_for_inputs();
  if (!team.needs_this_block()) return;
  ScoreRow row(row_scores<kInput>(params), weigher_of<kInput>(policy), params.row_summaries(),
               params.tiles(), team, memory);
  const Key drawn = is_usable(row) ? draw(row, policy, noise) : kNoKey;
  if (team.leads() && threadIdx.x == 0) store_draw(params.call, blockIdx.y, drawn);
}

/// Every warp tests all of the row's drafts, one to a lane.
struct Chain {
  __device__ explicit Chain(const Params<VerifyCall>& params) {
    const int draft = threadIdx.x % 32;
    const uint32_t passed =
        __ballot_sync(kAllLanes, passes(params.call, params.vocabulary, blockIdx.y, draft));
    emitted = __clz(__brev(~passed));
    accepted = __popc(passed);
    end = chain_link(params.call, params.vocabulary, blockIdx.y, emitted);
  }

  int emitted;
  int accepted;
  ChainLink end;
};

__global__ void __launch_bounds__(kSummariseThreads) summarise_chains(Params<VerifyCall> params) {
  wait_for_inputs();
  start_next_kernel();
  const ChainLink end = Chain(params).end;
  summarise(ResidualScores{end.target, end.draft, params.vocabulary}, {.probabilities = true},
            params.row_summaries());
}

__global__ void __launch_bounds__(kRowThreads, 2) verify_chains(Params<VerifyCall> params) {
  __shared__ RowMemory memory;
  const Chain chain(params);
  const Noise noise = row_noise(params.call.seeding, blockIdx.y, chain.emitted);
  start_next_kernel();
  wait_for_inputs();
  ScoreRow row(ResidualScores{chain.end.target, chain.end.draft, params.vocabulary},
               {.probabilities = true}, params.row_summaries(), params.tiles(), Team(false),
               memory);
  const TokenId last = draw_last(row, chain.end, noise);
  if (threadIdx.x == 0) store_chain(params.call, blockIdx.y, chain.emitted, chain.accepted, last);
}

template <Input kInput>
void launch_sample(const Params<SampleCall>& params, cudaStream_t stream) {
  const int rows = params.call.ids.size();
  launch(summarise_rows<kInput>, summarise_shape(rows, params.vocabulary), stream, params);
  launch(sample_rows<kInput>, row_shape(rows, !params.call.top_p.empty()), stream, params);
}

}  // namespace

size_t sampling_workspace_bytes(int batch, int vocabulary) {
  return sizeof(TileSummary) * batch * tile_count(vocabulary);
}

bool is_device_accessible(const void* memory) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory));
  return attributes.devicePointer == memory;
}

void sample(const SampleCall& call, int vocabulary, void* workspace, void* stream) {
  const auto run = !call.logits.empty()        ? launch_sample<Input::logits>
                   : !call.bf16_logits.empty() ? launch_sample<Input::bf16_logits>
                                               : launch_sample<Input::probabilities>;
  run({call, vocabulary, static_cast<TileSummary*>(workspace)}, static_cast<cudaStream_t>(stream));
}

void verify(const VerifyCall& call, int vocabulary, void* workspace, void* stream) {
  const Params<VerifyCall> params{call, vocabulary, static_cast<TileSummary*>(workspace)};
  const int rows = call.emitted.size();
  auto* queue = static_cast<cudaStream_t>(stream);
  launch(summarise_chains, summarise_shape(rows, vocabulary), queue, params);
  launch(verify_chains, row_shape(rows, false), queue, params);
}

}  // namespace treadle::cuda
