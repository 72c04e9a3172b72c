#include "backend/cpu/output/output_stage.h"

#include <algorithm>

#include "backend/cpu/sampling/score_row.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "exec/sampling/output_planner.h"

namespace treadle::cpu {

using namespace sampling;

struct OutputStage::State {
  State(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs, ThreadPool& pool)
      : pool(pool),
        planner(layout),
        arrays(describe_outputs(options, layout, inputs)),
        marks(make_lazy_array<Mark>(layout.slot_count * mark_stride(layout.vocabulary))),
        specials(make_lazy_array<SpecialToken>(size_t{kMaxSpecialTokens} * layout.slot_count)),
        distributions(
            make_lazy_array<float>(size_t{1} * options.distributions * layout.vocabulary)),
        scratch(make_lazy_array<float>(size_t{2} * pool.size() * layout.vocabulary)) {
    arrays.marks = marks.get();
    arrays.specials = specials.get();
    arrays.distributions = distributions.get();
  }

  void admit(const Admission& admission) {
    const SlotContents* contents = planner.admit(admission);
    if (contents == nullptr) return;
    const auto slot = index_of(admission.slot);
    std::fill_n(arrays.marks_of(slot), arrays.vocabulary, 0);
    for (const auto& [token, mark] : contents->marks) arrays.marks_of(slot)[token] = mark;
    std::ranges::copy(contents->specials, arrays.specials_of(slot));
  }

  void process(const OutputJob& job, std::span<float> scores) const {
    if (job.marked) {
      const Mark* slot_marks = arrays.marks_of(job.slot);
      for (TokenId token = 0; token < std::ssize(scores); ++token) {
        if (const Mark mark = with_drafts(slot_marks[token], token, job); mark != 0) {
          scores[token] = adjust(scores[token], token, mark, job, arrays.specials_of(job.slot),
                                 arrays.position(job));
        }
      }
    }
    if (job.mask >= 0) {
      const uint32_t* mask = arrays.mask_of(job);
      for (TokenId token = 0; token < std::ssize(scores); ++token) {
        scores[token] = masked(scores[token], token, mask[token / 32]);
      }
    }
  }

  /// A lone output runs outside any loop.
  ThreadPool* idle_pool() const { return plan.jobs.size() == 1 ? &pool : nullptr; }

  TokenId draw_output(int output, const Step& step, int thread) const {
    const OutputJob& job = plan.jobs[output];
    const std::span processed(&scratch[size_t{2} * thread * arrays.vocabulary], arrays.token_count);
    std::span scores(arrays.logits(output), arrays.token_count);
    if (job.has_processors()) {
      std::ranges::copy(scores, processed.begin());
      process(job, processed);
      scores = processed;
    }
    ScoreRow row(scores, arrays.token_count, job.policy.weigher,
                 processed.data() + arrays.vocabulary, idle_pool());
    return decide(row, job, arrays, step.draft_distributions,
                  Noise(job.seed, arrays.position(job)));
  }

  void report(int output) {
    const OutputJob& job = plan.jobs[output];
    const std::span logits(arrays.logits(output), arrays.vocabulary);
    ScoreRow row(logits, arrays.token_count, {}, nullptr, idle_pool());
    const TokenId token = job.draws() ? std::max(tokens[output], 0) : job.successor;
    logprobs[output] = LogSoftmax(row)(logits[token]);
    const int listed = list_top(row, job.top_logprobs);
    for (int i = 0; i < job.top_logprobs; ++i) {
      top[output * kMaxTopLogprobs + i] = top_entry(row, listed, i);
    }
  }

  ThreadPool& pool;
  OutputPlanner planner;
  OutputArrays arrays;
  LazyArray<Mark> marks;
  LazyArray<SpecialToken> specials;
  LazyArray<float> distributions;
  LazyArray<float> scratch;  // [threads, 2, vocabulary]

  OutputPlan plan;
  std::vector<TokenId> tokens;
  std::vector<float> logprobs;
  std::vector<TokenLogprob> top;
  std::vector<float> logits;
};

OutputStage::OutputStage(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs,
                         ThreadPool& pool)
    : state_(std::make_unique<State>(options, layout, inputs, pool)) {}

OutputStage::~OutputStage() = default;

StepResult OutputStage::run(const Step& step) {
  State& state = *state_;
  for (const Admission& admission : step.admissions) state.admit(admission);
  state.planner.plan(step, state.plan);
  state.arrays.masks = step.masks.data();

  const std::vector<OutputJob>& jobs = state.plan.jobs;
  const int outputs = jobs.size();
  state.tokens.resize(outputs);
  state.logprobs.resize(outputs);
  state.top.resize(outputs * kMaxTopLogprobs);
  state.pool.run(outputs, [&](int output, int thread) {
    if (jobs[output].draws()) state.tokens[output] = state.draw_output(output, step, thread);
    if (jobs[output].top_logprobs >= 0) state.report(output);
  });

  state.logits.clear();
  for (int output = 0; output < outputs; ++output) {
    const OutputJob& job = jobs[output];
    if (job.draws() && job.index == 0) {
      const int kept = kept_drafts(job, &state.tokens[output]);
      commit(job, state.arrays.position(job), kept, state.tokens[output + kept], state.arrays);
    }
    if (step.wants_logits) {
      const float* logits = state.arrays.logits(output);
      state.logits.insert(state.logits.end(), logits, logits + state.arrays.vocabulary);
    }
  }
  state.plan.settle(state.tokens, state.logprobs);
  return {state.plan.rows, state.tokens, state.logprobs, state.top, state.logits};
}

const float* OutputStage::distributions() const { return state_->distributions.get(); }

}  // namespace treadle::cpu
