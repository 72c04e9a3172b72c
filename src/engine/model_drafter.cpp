#include "engine/model_drafter.h"

#include <algorithm>
#include <utility>

#include "schedule/sequence.h"

namespace treadle {
namespace {

/// Per forecast. A rate too low to draft on drifts back, so that drafts are tried again.
constexpr float kRecoveryRate = 1.0F / 256;
constexpr int kPause = 64;

/// Chain sampling keeps more drafts than matching does, but it changes a seed's text.
bool uses_chain_sampling(const Sequence& sequence) {
  return !sequence.seeded && sequence.sampling.temperature > 0;
}

bool has_penalties(const SamplingParams& params) {
  return params.presence_penalty != 0 || params.frequency_penalty != 0 ||
         params.repetition_penalty != 1;
}

}  // namespace

ModelDrafter::ModelDrafter(std::unique_ptr<Executor> executor, float cost, bool prefix_caching)
    : executor_(std::move(executor)), cost_(cost), cache_(executor_->layout(), prefix_caching) {}

void ModelDrafter::forecast(std::span<const Sequence* const> sequences,
                            std::span<Forecast> forecasts) {
  const Layout& layout = executor_->layout();
  int vacancies = std::min(layout.max_sequences, layout.max_step_tokens) - leases_;
  for (size_t i = 0; i < sequences.size(); ++i) {
    Shadow& shadow = shadows_[sequences[i]->id];
    shadow.kept.fade(kRecoveryRate);
    shadow.pause = std::max(shadow.pause - 1, 0);
    const bool fits = sequences[i]->length() + kMaxDrafts <= context_limit(layout);
    if (!fits) close(*sequences[i], shadow);
    const bool drafts = fits && shadow.pause == 0 && (shadow.lease || vacancies-- > 0);
    forecasts[i].fill(drafts ? shadow.kept.value() : 0);
  }
}

const float* ModelDrafter::draft(std::span<Draft* const> drafts) {
  // Each step takes its token from the one before, on the device, so they overlap.
  int submitted = 0;
  for (plan_first_step(drafts); !step_.rows.empty(); plan_next_step(drafts, submitted)) {
    executor_->submit(step_);
    if (++submitted > 1) collect(submitted - 2);
  }
  if (submitted > 0) collect(submitted - 1);
  take_snapshots();
  return executor_->distributions();
}

/// Gets the pages that a draft needs, and has the next step set up the slot if it must.
bool ModelDrafter::reserve(const Draft& draft, Shadow& shadow) {
  const Sequence& sequence = *draft.sequence;
  const int positions = sequence.length() + draft.count - 1;
  const bool is_new = !shadow.lease;
  if (is_new) {
    const Hit hit = cache_.find(sequence.prefix(sequence.length() - 1), sequence.length());
    shadow.lease = cache_.open(hit, positions, 0);
    if (shadow.lease) ++leases_;
    shadow.computed = hit.resume;
    shadow.sampling = sequence.sampling;
    shadow.sampling.logprobs.reset();
    // Matching wants the target's random numbers. Chain sampling needs independent ones.
    if (uses_chain_sampling(sequence)) shadow.sampling.seed = ~*sequence.sampling.seed;
  }
  if (!shadow.lease || !cache_.grow(*shadow.lease, positions)) return false;
  if (shadow.saved) cache_.restore(*shadow.lease, *std::exchange(shadow.saved, std::nullopt));
  // The slot's penalties have counted the drafts that were rejected.
  if (is_new || has_penalties(shadow.sampling)) {
    step_.admissions.push_back(
        {shadow.lease->rings.slot, &shadow.sampling, sequence.tokens, sequence.prompt_length});
  }
  return true;
}

/// Runs the tokens that the draft model has not seen, and draws the first drafts.
void ModelDrafter::plan_first_step(std::span<Draft* const> drafts) {
  step_ = {};
  owners_[0].clear();
  int spare_tokens = executor_->layout().max_step_tokens - static_cast<int>(drafts.size());
  int distributions = 0;
  for (Draft* draft : drafts) {
    const Sequence& sequence = *draft->sequence;
    Shadow& shadow = shadows_.at(sequence.id);
    const bool reads_chunks = !shadow.lease || shadow.computed < shadow.lease->chunked_end;
    if (reads_chunks && 1 + spare_tokens < executor_->layout().state_chunk) {
      draft->count = 0;
      continue;
    }
    if (!reserve(*draft, shadow)) {
      close(sequence, shadow);
      shadow.pause = kPause;
      draft->count = 0;
      continue;
    }

    const int start = shadow.computed;
    int end = std::min(sequence.length(), start + 1 + spare_tokens);
    if (const int point = cache_.turn_point(sequence.prompt_length);
        cache_.is_recurrent() && cache_.takes_snapshots() && start < point && point <= end) {
      end = point;
      at_turn_point_.push_back(&sequence);
    }
    const int count = cache_.row_end(*shadow.lease, end) - start;
    spare_tokens -= count - 1;
    const auto tokens = std::span(sequence.tokens).subspan(start, count);
    if (start + count < sequence.length()) {
      draft->count = 0;
    } else if (uses_chain_sampling(sequence)) {
      draft->count = std::min(draft->count, kDistributions - distributions);
      draft->distribution = std::exchange(distributions, distributions + draft->count);
    }
    shadow.computed += count;
    step_.tokens.insert(step_.tokens.end(), tokens.begin(), tokens.end());
    add_row(cache_.row(*shadow.lease, start, count), *draft, 0);
  }
  if (!step_.rows.empty()) step_.ring_copies = cache_.take_copies();
  if (cache_.is_recurrent()) save_states(drafts);
}

/// Has the second step copy the states that it would move past their sequences' tokens.
void ModelDrafter::save_states(std::span<Draft* const> drafts) {
  for (Draft* draft : drafts) {
    if (draft->count < 2) continue;
    Shadow& shadow = shadows_.at(draft->sequence->id);
    shadow.saved = cache_.begin_snapshot(*shadow.lease);
    if (!shadow.saved) draft->count = 1;
  }
}

/// Rings serve the next turn from wherever a sequence closes, but recurrent state does not.
void ModelDrafter::take_snapshots() {
  for (const Sequence* sequence : std::exchange(at_turn_point_, {})) {
    Shadow& shadow = shadows_.at(sequence->id);
    cache_.commit(*shadow.lease, sequence->prefix(shadow.computed));
    if (const auto snapshot = cache_.begin_snapshot(*shadow.lease)) {
      cache_.end_snapshot(*shadow.lease, *snapshot, shadow.computed);
    }
  }
}

void ModelDrafter::plan_next_step(std::span<Draft* const> drafts, int index) {
  step_ = {};
  if (index == kMaxDrafts) return;
  owners_[index].clear();
  for (Draft* draft : drafts) {
    if (index >= draft->count) continue;
    Lease& lease = *shadows_.at(draft->sequence->id).lease;
    Row row = cache_.row(lease, draft->sequence->length() + index - 1, 1);
    row.continues = true;
    step_.tokens.push_back(0);
    add_row(row, *draft, index);
  }
  if (!step_.rows.empty()) step_.ring_copies = cache_.take_copies();
}

void ModelDrafter::add_row(Row row, Draft& draft, int index) {
  row.samples = index < draft.count;
  if (row.samples && draft.distribution >= 0) row.keep_distribution = draft.distribution + index;
  step_.rows.push_back(row);
  owners_[index].push_back(&draft);
}

void ModelDrafter::collect(int index) {
  const StepResult result = executor_->wait();
  for (size_t i = 0; i < result.rows.size(); ++i) {
    Draft& draft = *owners_[index][i];
    if (result.rows[i].failed) draft.count = std::min(draft.count, index);
    if (index < draft.count) draft.tokens[index] = result.tokens[result.rows[i].first_output];
  }
}

void ModelDrafter::verified(const Sequence& sequence, int drafted, int kept) {
  Shadow& shadow = shadows_.at(sequence.id);
  // The last draft was drawn but never run.
  if (!shadow.saved) shadow.computed += std::min(kept, drafted - 1);
  for (int i = 0; i < std::min(kept + 1, drafted); ++i) shadow.kept.record(i < kept);
}

void ModelDrafter::forget(const Sequence& sequence) {
  auto entry = shadows_.extract(sequence.id);
  if (!entry.empty()) close(sequence, entry.mapped());
}

void ModelDrafter::close(const Sequence& sequence, Shadow& shadow) {
  if (!shadow.lease) return;
  --leases_;
  if (shadow.saved) cache_.discard(*std::exchange(shadow.saved, std::nullopt));
  cache_.close(*std::exchange(shadow.lease, std::nullopt),
               sequence.prefix(std::min(shadow.computed, sequence.length())));
}

}  // namespace treadle
