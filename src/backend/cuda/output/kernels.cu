#include "backend/cuda/output/kernels.h"

#include "backend/cuda/sampling/score_row.cuh"
#include "backend/cuda/sampling/summarise.cuh"

// The step and its jobs are copied in before the forward pass begins, so kernels read them while
// they wait for it. Block row y works on output y.
namespace treadle::cuda {
namespace {

using namespace sampling;

/// Few tokens need this, and it is long.
__device__ __noinline__ float adjust_marked(float logit, Mark stored, int id, const OutputJob& job,
                                            const SpecialToken* specials, int position) {
  const Mark mark = with_drafts(stored, id, job);
  return mark != 0 ? adjust(logit, id, mark, job, specials, position) : logit;
}

/// Applies a job's processors as it reads, which leaves the model's own logits for their
/// log-probabilities.
struct ProcessedScores {
  FloatScores logits;
  int size;
  const OutputJob& job;
  const Mark* marks;     // Or null.
  const uint32_t* mask;  // Or null.
  const SpecialToken* specials;
  int position;

  __device__ float operator[](int id) const {
    if (id >= size) return -kInfinity;
    const uint32_t allowed = mask != nullptr ? mask[id / 32] : ~0U;
    float score = logits[id];
    if (marks != nullptr) score = adjust_marked(score, marks[id], id, job, specials, position);
    return masked(score, id, allowed);
  }

  __device__ void read(TileShare& share) const {
    logits.read(share);
    if (marks != nullptr) {
      for (uint32_t todo = marked_in(share); todo != 0; todo &= todo - 1) {
        const int which = __ffs(todo) - 1;
        const int id = share.id(which);
        const float score = adjust_marked(logits[id], marks[id], id, job, specials, position);
#pragma unroll
        for (int i = 0; i < TileShare::kSize; ++i)
          share.scores[i] = i == which ? score : share.scores[i];
      }
    }
    if (mask == nullptr) return;
#pragma unroll
    for (int i = 0; i < TileShare::kSize; ++i) {
      const int quad = share.id(i & ~3);
      const uint32_t allowed = quad < size ? mask[quad / 32] : 0;
      share.scores[i] = masked(share.scores[i], share.id(i), allowed);
    }
  }

  __device__ void prefetch(int tile) const { logits.prefetch(tile); }

 private:
  /// Bit i is set if token i of the share has a mark, or is a draft ahead of this output.
  __device__ uint32_t marked_in(const TileShare& share) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < TileShare::kSize; i += 4) {
      const auto four =
          share.id(i) < size ? *reinterpret_cast<const uint2*>(marks + share.id(i)) : uint2{};
      const uint32_t set = (four.x << 16 != 0) | (four.x >> 16 != 0) << 1 |
                           (four.y << 16 != 0) << 2 | (four.y >> 16 != 0) << 3;
      bits |= set << i;
    }
    for (int i = 0; i < job.index; ++i) {
      const int at = job.draft_tokens[i] - share.first_id();
      const int which = at / (4 * TileShare::kLanes) * 4 + at % 4;
      if (at >= 0 && at < kTile && TileShare::offset(which) == at && job.draft_tokens[i] < size)
        bits |= 1U << which;
    }
    return bits;
  }
};

__device__ FloatScores my_logits(const OutputArrays& arrays, int size) {
  return {arrays.logits(blockIdx.y), size, true};
}

template <class Scores>
__device__ Scores drawn_scores(const OutputArrays& arrays, const OutputJob& job, int position) {
  if constexpr (std::is_same_v<Scores, FloatScores>) {
    return my_logits(arrays, arrays.token_count);
  } else {
    return {my_logits(arrays, arrays.token_count),
            arrays.token_count,
            job,
            job.marked ? arrays.marks_of(job.slot) : nullptr,
            job.mask >= 0 ? arrays.mask_of(job) : nullptr,
            arrays.specials_of(job.slot),
            position};
  }
}

__device__ const OutputJob& my_job(const OutputParams& params) {
  return reinterpret_cast<const OutputJob*>(params.step + 1)[blockIdx.y];
}

/// The block's job, in shared memory.
__device__ const OutputJob& stage_my_job(const OutputParams& params) {
  __shared__ uint64_t words[sizeof(OutputJob) / sizeof(uint64_t)];
  if (threadIdx.x < std::size(words)) {
    memcpy(&words[threadIdx.x], reinterpret_cast<const uint64_t*>(&my_job(params)) + threadIdx.x,
           8);
  }
  __syncthreads();
  return *reinterpret_cast<const OutputJob*>(words);
}

__device__ TileSummary* my_summaries(const OutputParams& params) {
  return params.summaries + blockIdx.y * tile_count(params.arrays.vocabulary);
}

template <class Scores>
__global__ void __launch_bounds__(kSummariseThreads) summarise_draws(OutputParams params) {
  start_next_kernel();
  const OutputJob& job = my_job(params);
  const bool wanted = (blockIdx.y < params.step->outputs) & job.draws();
  const float scale = job.policy.weigher.scale;
  wait_for_inputs();
  if (!wanted) return;
  summarise(drawn_scores<Scores>(params.arrays, job, params.arrays.position(job)), {.scale = scale},
            my_summaries(params));
}

/// The last of a row's draws to finish commits them all.
__device__ void finish_draw(const OutputParams& params, const OutputJob& job, int position,
                            TokenId token) {
  params.drawn[blockIdx.y] = token;
  const int first = blockIdx.y - job.index;
  if (job.drafts == 0) return commit(job, position, 0, token, params.arrays);
  __threadfence();
  if (atomicInc(&params.finished[first], job.drafts) != job.drafts) return;
  __threadfence();
  const volatile TokenId* drawn = params.drawn + first;
  const int kept = kept_drafts(job, drawn);
  commit(job, position, kept, drawn[kept], params.arrays);
}

template <class Scores>
__global__ void __launch_bounds__(kRowThreads, std::is_same_v<Scores, FloatScores> ? 2 : 1)
    draw_outputs(OutputParams params) {
  __shared__ RowMemory memory;
  start_next_kernel();
  const OutputStep step = *params.step;
  const OutputJob& job = stage_my_job(params);
  const Team team(may_sweep(job));
  const bool wanted = blockIdx.y < step.outputs && job.draws() && team.needs_this_block();
  wait_for_inputs();
  if (!wanted) return;

  const int position = params.arrays.position(job);
  ScoreRow row(drawn_scores<Scores>(params.arrays, job, position),
               {.scale = job.policy.weigher.scale}, my_summaries(params),
               tile_count(params.arrays.token_count), team, memory);
  const Noise noise(job.seed, position);
  TokenId token = kNoToken;
  if constexpr (std::is_same_v<Scores, ProcessedScores>) {
    token = decide(row, job, params.arrays, step.draft_distributions, noise);
  } else if (is_usable(row)) {
    token = id_of(draw(row, job.policy, noise));
  }
  if (team.leads() && threadIdx.x == 0) step.tokens[blockIdx.y] = token;
  team.sync();  // No thread may still be reading the cursor or the marks.
  if (team.leads() && threadIdx.x == 0) finish_draw(params, job, position, token);
}

__global__ void __launch_bounds__(kSummariseThreads) summarise_logits(OutputParams params) {
  start_next_kernel();
  const OutputJob& job = my_job(params);
  // A draw from the model's own distribution has left these summaries, up to the last token.
  const bool known = job.draws() && !job.has_processors() && job.policy.weigher.scale == kLog2E &&
                     (blockIdx.x + 1) * kSummariseTokens <= params.arrays.token_count;
  const bool wanted = blockIdx.y < params.step->outputs && job.top_logprobs >= 0 && !known;
  wait_for_inputs();
  if (!wanted) return;
  summarise(my_logits(params.arrays, params.arrays.vocabulary), {}, my_summaries(params));
}

__global__ void __launch_bounds__(kRowThreads, 2) report_logprobs(OutputParams params) {
  __shared__ RowMemory memory;
  start_next_kernel();
  const OutputStep step = *params.step;
  const OutputJob& job = stage_my_job(params);
  wait_for_inputs();
  if (blockIdx.y >= step.outputs || job.top_logprobs < 0) return;

  const float* logits = params.arrays.logits(blockIdx.y);
  const float logit = logits[job.draws() ? max(params.drawn[blockIdx.y], 0) : job.successor];
  ScoreRow row(my_logits(params.arrays, params.arrays.token_count), {}, my_summaries(params),
               tile_count(params.arrays.vocabulary), Team(false), memory);
  if (threadIdx.x == 0) step.logprobs[blockIdx.y] = LogSoftmax(row)(logit);
  const int listed = list_top(row, job.top_logprobs);
  if (threadIdx.x < job.top_logprobs) {
    step.top[blockIdx.y * kMaxTopLogprobs + threadIdx.x] = top_entry(row, listed, threadIdx.x);
  }
}

struct AdmissionParams {
  OutputArrays arrays;
  int slot;
  std::span<const MarkedToken> marks;
  std::span<const SpecialToken> specials;
};

__global__ void admit(AdmissionParams params) {
  wait_for_inputs();
  Mark* marks = params.arrays.marks_of(params.slot);
  for (int i = threadIdx.x * 8; i < params.arrays.vocabulary; i += blockDim.x * 8) {
    *reinterpret_cast<uint4*>(marks + i) = {};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < params.marks.size(); i += blockDim.x) {
    const MarkedToken entry = params.marks.data()[i];
    marks[entry.token] = entry.mark;
  }
  for (int i = threadIdx.x; i < params.specials.size(); i += blockDim.x) {
    params.arrays.specials_of(params.slot)[i] = params.specials.data()[i];
  }
}

template <class Scores>
void launch_draws(const OutputParams& params, bool sweeps, int capacity, cudaStream_t stream) {
  launch(summarise_draws<Scores>, summarise_shape(capacity, params.arrays.token_count), stream,
         params);
  launch(draw_outputs<Scores>, row_shape(capacity, sweeps), stream, params);
}

}  // namespace

void launch_admission(const OutputArrays& arrays, int slot, std::span<const MarkedToken> marks,
                      std::span<const SpecialToken> specials, cudaStream_t stream) {
  launch(admit, {dim3(1), 1024}, stream, AdmissionParams{arrays, slot, marks, specials});
}

void launch_outputs(const OutputParams& params, OutputNeeds needs, int capacity,
                    cudaStream_t stream) {
  const auto draws = needs.extras ? launch_draws<ProcessedScores> : launch_draws<FloatScores>;
  draws(params, needs.sweeps, capacity, stream);
  if (!needs.logprobs) return;
  launch(summarise_logits, summarise_shape(capacity, params.arrays.vocabulary), stream, params);
  launch(report_logprobs, row_shape(capacity, false), stream, params);
}

}  // namespace treadle::cuda
