// A sequence's life outside planning: arrival, results, cancellation and preemption.

#include "schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace treadle {

Scheduler::Scheduler(const Layout& layout, const SchedulerOptions& options)
    : layout_(layout),
      options_(options),
      cache_(layout, options.prefix_caching),
      speculator_(options.drafters, options.verify_cost),
      waiting_(get_max_running()) {}

void Scheduler::add(RequestId first_id, const std::shared_ptr<const RequestGroup>& request,
                    uint64_t seed) {
  const std::shared_ptr<GroupState> group = waiting_.make_group(request->tenant);
  for (int choice = 0; choice < request->get_choice_count(); ++choice) {
    const RequestId id{std::to_underlying(first_id) + choice};
    const auto entry =
        sequences_.try_emplace(id, id, request, choice, group, seed, context_limit(layout_)).first;
    waiting_.push(entry->second);
  }
}

void Scheduler::cancel(RequestId id) {
  const auto entry = sequences_.find(id);
  if (entry == sequences_.end() || entry->second.finished) return;
  Sequence& sequence = entry->second;
  deliver(sequence,
          {.cached_tokens = sequence.cached_tokens.value_or(0), .finish = FinishReason::cancelled});
  if (!sequence.lease) {
    waiting_.erase(sequence);
    sequences_.erase(entry);
  } else if (sequence.rows_in_flight == 0) {
    remove_finished();
  }
}

void Scheduler::retire(const StepResult& result) {
  const StepInFlight& step = in_flight(0);
  for (size_t i = 0; i < step.rows.size(); ++i) retire_row(step.rows[i], result.rows[i], result);
  oldest_ = (oldest_ + 1) % Executor::kStepsInFlight;
  --steps_in_flight_;
  ++totals_.steps;
  remove_finished();
}

void Scheduler::retire_row(const RowInFlight& flight, const RowResult& outcome,
                           const StepResult& result) {
  Sequence& sequence = *flight.sequence;
  const Row& row = flight.row;
  --sequence.rows_in_flight;
  if (!sequence.finished) {
    if (auto update = sequence.absorb(row, outcome, result)) deliver(sequence, std::move(*update));
  }
  sequence.failed |= outcome.failed;

  if (!sequence.failed) {
    int end = row.start + row.count;
    if (row.drafts > 0) {
      const int kept = outcome.count - 1;
      end -= row.drafts - kept;
      sequence.planned = end;
      ++totals_.drafts;
      totals_.drafted_tokens += row.drafts;
      totals_.accepted_tokens += kept;
      flight.drafter->verified(sequence, row.drafts, kept);
    }
    // A finished sequence has dropped the tokens past its end.
    sequence.computed = std::min(end, sequence.length());
    cache_.commit(*sequence.lease, sequence.prefix(sequence.computed));
  }
  if (flight.snapshot) cache_.end_snapshot(*sequence.lease, *flight.snapshot, sequence.computed);
  std::erase_if(sequence.snapshot_points, [&](int point) { return point <= sequence.computed; });
  waiting_.wake(sequence);
}

void Scheduler::deliver(Sequence& sequence, Update update) {
  sequence.finished = update.finish.has_value();
  update.choice = sequence.choice;
  totals_.generated_tokens += std::ssize(update.tokens);
  deliveries_.push_back({sequence.id, std::move(update)});
}

void Scheduler::stop(Sequence& sequence) {
  cache_.close(*std::exchange(sequence.lease, std::nullopt), sequence.prefix(sequence.computed));
  waiting_.mark_stopped(sequence);
  waiting_.wake(sequence);
  speculator_.forget(sequence);
}

/// The caller removes the sequence from `running_`.
void Scheduler::preempt(Sequence& sequence) {
  stop(sequence);
  sequence.mask_deferred = false;
  waiting_.push(sequence);
  ++totals_.preemptions;
}

void Scheduler::remove_finished() {
  std::erase_if(running_, [&](Sequence* sequence) {
    if (sequence->rows_in_flight > 0) return false;
    if (sequence->finished) {
      stop(*sequence);
      sequences_.erase(RequestId{sequence->id});
      return true;
    }
    if (!sequence->mask_deferred) return false;
    preempt(*sequence);
    return true;
  });
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = waiting_.size();
  stats.used_pages = cache_.held_pages();
  return stats;
}

}  // namespace treadle
