// What goes into a step: first a token for every decoding sequence, then prompts, then drafts.

#include <algorithm>
#include <utility>

#include "schedule/scheduler.h"

namespace treadle {

const Step* Scheduler::plan() {
  if (steps_in_flight_ == Executor::kStepsInFlight || mask_count_ > 0) return nullptr;
  if (steps_in_flight_ > 0 && in_flight(steps_in_flight_ - 1).has_drafts) return nullptr;
  if ((steps_in_flight_ > 0 && preemption_due_) || !make_room()) return nullptr;
  // While prompts wait, the device has better work than guesses.
  auto drafts = prefilling_.empty() ? speculator_.choose(decoding_) : std::span<Draft>();
  // Drafts follow the last token, so it must be known.
  if (steps_in_flight_ > 0 && !drafts.empty()) return nullptr;

  StepInFlight& flight = in_flight(steps_in_flight_);
  flight.rows.clear();
  flight.has_drafts = false;
  started_.clear();
  step_.admissions.clear();
  step_.rows.clear();
  step_.tokens.clear();
  spare_tokens_ = layout_.max_step_tokens - static_cast<int>(decoding_.size());
  spare_outputs_ = layout_.max_step_outputs - static_cast<int>(decoding_.size());

  admit();
  if (drafts.size() != decoding_.size()) drafts = {};  // A decoding sequence was preempted.
  if (decoding_.empty() && prefilling_.empty()) return nullptr;
  // The snapshots of this step's rows, begun below, are copied at the start of the next.
  step_.ring_copies = cache_.take_copies();
  order_prompts();
  for (Sequence* sequence : prefilling_) {
    if (!add_prefill_row(*sequence)) break;
  }
  fit_drafts(drafts);
  step_.draft_distributions = speculator_.make(drafts);
  for (size_t i = 0; i < decoding_.size(); ++i) {
    add_decode_row(*decoding_[i], drafts.empty() ? Draft{} : drafts[i]);
  }
  masks_.resize(size_t{1} * mask_count_ * ceil_div(layout_.vocabulary, 32));
  step_.masks = masks_;
  ++steps_in_flight_;
  return &step_;
}

std::span<const MaskJob> Scheduler::take_mask_jobs() {
  if (mask_count_ == 0 || steps_in_flight_ > 1) return {};
  const size_t words = masks_.size() / std::exchange(mask_count_, 0);
  mask_jobs_.clear();
  std::span<const TokenId> tokens = step_.tokens;
  for (const auto& [sequence, row, drafter, snapshot] : in_flight(0).rows) {
    if (row.mask >= 0) {
      mask_jobs_.push_back({sequence, tokens.first(row.count).last(row.drafts),
                            std::span(masks_).subspan(row.mask * words, (1 + row.drafts) * words)});
    }
    tokens = tokens.subspan(row.count);
  }
  return mask_jobs_;
}

/// Sorts the running sequences by what they do next, and gives each that decodes the page for its
/// next token. Preempts if it must, but only with no step in flight: returns false to wait for
/// that.
bool Scheduler::make_room() {
  decoding_.clear();
  prefilling_.clear();
  for (size_t i = 0; i < running_.size();) {
    Sequence& sequence = *running_[i];
    if (sequence.finished || sequence.mask_deferred) {
      // It waits for its last row to retire.
    } else if (!sequence.decodes()) {
      prefilling_.push_back(&sequence);
    } else if (sequence.planned + 1 < sequence.limit) {
      if (!cache_.grow(*sequence.lease, sequence.planned + 1)) {
        if (steps_in_flight_ > 0) return false;
        Sequence* victim = waiting_.find_victim(running_);
        const auto position = std::ranges::find(running_, victim);
        if (std::cmp_less(position - running_.begin(), i)) {
          --i;
          std::erase(decoding_, victim);
          std::erase(prefilling_, victim);
        }
        running_.erase(position);
        preempt(*victim);
        continue;
      }
      decoding_.push_back(&sequence);
    }
    ++i;
  }
  return true;
}

/// Cuts the drafts down to what the step and the cache have left.
void Scheduler::fit_drafts(std::span<Draft> drafts) {
  int spare = std::min(spare_tokens_, spare_outputs_);
  for (size_t i = 0; i < drafts.size(); ++i) {
    int& count = drafts[i].count;
    count = std::min(count, spare);
    while (!cache_.grow(*decoding_[i]->lease, decoding_[i]->length() + count)) --count;
    spare -= count;
  }
}

void Scheduler::add_decode_row(Sequence& sequence, const Draft& draft) {
  Row row = cache_.row(*sequence.lease, sequence.planned, 1 + draft.count);
  row.continues = sequence.planned == sequence.length();
  row.samples = true;
  row.drafts = draft.count;
  if (draft.count > 0) row.draft_distribution = draft.distribution;
  step_.tokens.push_back(row.continues ? 0 : sequence.tokens.back());
  step_.tokens.insert(step_.tokens.end(), draft.tokens.begin(), draft.tokens.begin() + draft.count);
  add_row(sequence, row).drafter = draft.drafter;
}

/// Tenants take turns to come first, so that no tenant's long prompt holds up another tenant's.
void Scheduler::order_prompts() {
  if (waiting_.tenants().size() < 2 || prefilling_.empty()) return;
  std::ranges::stable_sort(prefilling_, {}, [](const Sequence* sequence) {
    return sequence->group->tenant->last_prefill_step;
  });
  prefilling_.front()->group->tenant->last_prefill_step = totals_.steps + steps_in_flight_ + 1;
}

/// Returns false if the step has no room for it. Later prompts must then wait too, or they could
/// keep a whole chunk from ever fitting.
bool Scheduler::add_prefill_row(Sequence& sequence) {
  const int start = sequence.planned;
  const bool scores = sequence.scores_prompt && start + 1 < sequence.prompt_length;
  int end = start + std::min(sequence.length() - start, spare_tokens_);
  if (scores) end = std::min(end, start + spare_outputs_);
  end = cache_.row_end(*sequence.lease, end);
  if (end == start || spare_outputs_ == 0) return false;

  // A snapshot after the row serves the points within reach of its end. For any other it is cut,
  // unless it can take that one on its way.
  const auto point = std::ranges::upper_bound(sequence.snapshot_points, start);
  const auto points = std::ranges::upper_bound(sequence.snapshot_points, end) - point;
  const bool inside = points == 1 && cache_.row_can_snapshot(*sequence.lease, *point);
  if (points > 0 && !inside && end - *point > snapshot_reach()) end = *point;

  Row row = cache_.row(*sequence.lease, start, end - start);
  row.samples = end == sequence.length();
  row.scores = scores;
  if (scores && !row.samples) row.successor = sequence.tokens[end];
  step_.tokens.insert(step_.tokens.end(), sequence.tokens.begin() + start,
                      sequence.tokens.begin() + end);
  spare_tokens_ -= row.count;
  spare_outputs_ -= row.output_count();

  std::optional<Rings> snapshot;
  if (points > 0) {
    snapshot = inside ? cache_.begin_snapshot(row, *point) : cache_.begin_snapshot(*sequence.lease);
  }
  add_row(sequence, row).snapshot = snapshot;
  return true;
}

Scheduler::RowInFlight& Scheduler::add_row(Sequence& sequence, Row row) {
  StepInFlight& flight = in_flight(steps_in_flight_);
  if (row.samples && sequence.request->make_mask) {
    row.mask = mask_count_;
    mask_count_ += 1 + row.drafts;
  }
  flight.has_drafts |= row.drafts > 0;
  sequence.planned = row.start + row.count;
  ++sequence.rows_in_flight;
  step_.rows.push_back(row);
  return flight.rows.emplace_back(&sequence, row);
}

}  // namespace treadle
