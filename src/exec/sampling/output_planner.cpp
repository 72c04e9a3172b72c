#include "exec/sampling/output_planner.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "base/error.h"
#include "base/integers.h"
#include "treadle/sampling.h"

namespace treadle::sampling {
namespace {

std::vector<SpecialToken> special_tokens(const SamplingParams& params) {
  std::map<TokenId, SpecialToken> by_id;
  const auto entry = [&](TokenId token) -> SpecialToken& {
    return by_id.try_emplace(token, SpecialToken{token}).first->second;
  };
  for (const auto& [token, bias] : params.logit_bias) entry(token).bias += bias;
  if (params.min_tokens > 0) {
    for (const TokenId token : params.stop_tokens) entry(token).stops = true;
  }
  const auto values = std::views::values(by_id);
  return {values.begin(), values.end()};
}

void add_scoring_jobs(const Row& row, std::span<const TokenId> tokens, int count,
                      const OutputJob& common, std::vector<OutputJob>& jobs) {
  for (int i = 1; i <= count; ++i) {
    jobs.push_back({.slot = common.slot,
                    .successor = i < row.count ? tokens[i] : row.successor,
                    .top_logprobs = common.top_logprobs});
  }
}

void add_drawing_jobs(const Row& row, std::span<const TokenId> tokens, OutputJob job,
                      std::vector<OutputJob>& jobs) {
  job.drafts = row.drafts;
  std::ranges::copy(tokens.last(row.drafts), job.draft_tokens);
  for (int i = 0; i <= row.drafts; ++i) {
    const bool chains = row.draft_distribution >= 0 && i < row.drafts;
    job.index = i;
    job.mask = row.mask >= 0 ? row.mask + i : -1;
    job.keep_distribution = i == 0 ? row.keep_distribution : -1;
    job.draft_distribution = chains ? row.draft_distribution + i : -1;
    jobs.push_back(job);
  }
}

}  // namespace

void OutputPlan::settle(std::span<TokenId> tokens, std::span<const float> logprobs) {
  for (RowResult& row : rows) {
    if (row.count == 0) continue;
    const int end = row.first_output + row.count;
    if (const OutputJob& last = jobs[end - 1]; last.draws()) {
      row.count -= last.drafts - kept_drafts(last, &tokens[end - 1 - last.drafts]);
    }
    for (int i = row.first_output; i < end; ++i) {
      if (!jobs[i].draws()) tokens[i] = jobs[i].successor;
      const bool failed =
          tokens[i] == kNoToken || (jobs[i].top_logprobs >= 0 && std::isnan(logprobs[i]));
      if (failed && i < row.first_output + row.count) row.failed = true;
      if (tokens[i] == kNoToken) tokens[i] = 0;
    }
  }
}

OutputPlanner::OutputPlanner(const Layout& layout)
    : slots_(layout.slot_count), marks_(layout.vocabulary) {}

const SlotContents* OutputPlanner::admit(const Admission& admission) {
  const SamplingParams& params = *admission.params;
  const bool penalised = params.presence_penalty != 0 || params.frequency_penalty != 0 ||
                         params.repetition_penalty != 1;
  contents_.specials = special_tokens(params);
  OutputJob& job = slots_[index_of(admission.slot)];
  job = {.policy = make_policy(params.temperature, params.top_k, params.top_p, params.min_p),
         .seed = *params.seed,
         .top_logprobs = params.logprobs.value_or(-1),
         .marked = penalised || !contents_.specials.empty(),
         .presence_penalty = params.presence_penalty,
         .frequency_penalty = params.frequency_penalty,
         .repetition_penalty = params.repetition_penalty,
         .special_tokens = static_cast<int>(contents_.specials.size()),
         .stops_from = admission.prompt_length +
                       std::min(params.min_tokens, kAnyCount - admission.prompt_length)};
  if (!job.marked) return nullptr;

  contents_.marks.clear();
  const auto mark_of = [&](TokenId token) -> Mark& {
    if (marks_[token] == 0) contents_.marks.push_back({token});
    return marks_[token];
  };
  for (const SpecialToken& special : contents_.specials) mark_of(special.token) |= kSpecial;
  for (int i = 0; penalised && i < std::ssize(admission.history); ++i) {
    Mark& mark = mark_of(admission.history[i]);
    mark = i < admission.prompt_length ? mark | kInPrompt : counted(mark);
  }
  for (MarkedToken& entry : contents_.marks) std::swap(entry.mark, marks_[entry.token]);
  return &contents_;
}

void OutputPlanner::plan(const Step& step, OutputPlan& plan) const {
  plan.jobs.clear();
  plan.rows.clear();
  std::span<const TokenId> remaining = step.tokens;
  for (const Row& row : step.rows) {
    const auto tokens = remaining.first(row.count);
    remaining = remaining.subspan(row.count);
    plan.rows.push_back({static_cast<int>(plan.jobs.size()), row.output_count()});

    OutputJob common = slots_[index_of(row.slot)];
    common.slot = index_of(row.slot);
    if (row.scores) common.top_logprobs = std::max(common.top_logprobs, 0);
    const int draws = row.samples ? 1 + row.drafts : 0;
    add_scoring_jobs(row, tokens, row.output_count() - draws, common, plan.jobs);
    if (row.samples) add_drawing_jobs(row, tokens, common, plan.jobs);
  }
}

OutputArrays describe_outputs(const ExecutorOptions& options, const Layout& layout,
                              OutputInputs inputs) {
  if (layout.vocabulary > SamplingPlan::kMaxVocabulary) {
    fail("the sampler takes a vocabulary of at most {}, and the model's is {}",
         SamplingPlan::kMaxVocabulary, layout.vocabulary);
  }
  const bool limited = options.token_count > 0 && options.token_count < layout.vocabulary;
  return {inputs, layout.vocabulary, limited ? options.token_count : layout.vocabulary};
}

}  // namespace treadle::sampling
