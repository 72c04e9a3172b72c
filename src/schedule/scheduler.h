#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "cache/cache.h"
#include "schedule/mask_job.h"
#include "schedule/request.h"
#include "schedule/sequence.h"
#include "schedule/speculator.h"
#include "schedule/stats.h"
#include "schedule/waiting_queue.h"

namespace treadle {

struct SchedulerOptions {
  bool prefix_caching = true;
  int reserve_tokens = 0;          ///< See `EngineOptions`.
  std::vector<Drafter*> drafters;  ///< They outlive the scheduler.
  float verify_cost = 0;           ///< See `Speculator`.
};

struct Delivery {
  RequestId id;
  Update update;
};

/// Decides what each step runs, and turns its result into updates. It has no thread and no clock.
///
/// `WaitingQueue` decides the order of admission and of preemption.
class Scheduler {
 public:
  Scheduler(const Layout& layout, const SchedulerOptions& options);

  /// The choices get consecutive ids from `first_id`. Ids must rise, and the request must be valid.
  /// `seed` is used if it has none.
  void add(RequestId first_id, const std::shared_ptr<const RequestGroup>& request, uint64_t seed);
  /// Does nothing if the request has finished.
  void cancel(RequestId id);

  /// The step to submit next, valid until the next call to the scheduler. Null if there is no work,
  /// if a step in flight must retire first, or if one still lacks its masks.
  const Step* plan();
  /// The jobs that fill in the last step's masks, once the steps before it have retired; then none.
  /// Run them before the next call to the scheduler.
  std::span<const MaskJob> take_mask_jobs();
  /// Takes the result of the oldest step in flight.
  void retire(const StepResult& result);

  /// The updates made so far. The caller clears them.
  std::vector<Delivery>& deliveries() { return deliveries_; }
  /// The requests that the last step planned is the first to run.
  std::span<const RequestId> started() const { return started_; }
  int steps_in_flight() const { return steps_in_flight_; }
  SchedulerStats stats() const;
  const Cache& cache() const { return cache_; }

 private:
  struct RowInFlight {
    Sequence* sequence;
    Row row;
    Drafter* drafter = nullptr;     ///< Of its drafts.
    std::optional<Rings> snapshot;  ///< Taken after this row, or inside it.
  };

  struct StepInFlight {
    std::vector<RowInFlight> rows;
    bool has_drafts = false;  ///< The next step cannot be planned without its result.
  };

  // planning.cpp
  bool make_room();
  void fit_drafts(std::span<Draft> drafts);
  void add_decode_row(Sequence& sequence, const Draft& draft);
  void order_prompts();
  bool add_prefill_row(Sequence& sequence);
  RowInFlight& add_row(Sequence& sequence, Row row);

  // admission.cpp
  void admit();
  int survey_running();
  bool preempt_for(const Sequence& waiting, int missing_page_count);
  int count_own_pages(const auto& is_selected) const;
  bool follow_leader(Sequence& sequence, const Hit& hit);
  std::optional<int> promise_prefix(Sequence& leader, int position);
  int snapshot_reach() const;
  int growth_pages(const Sequence& sequence) const;
  void start(Sequence& sequence, const Hit& hit, Lease lease);

  // scheduler.cpp
  void retire_row(const RowInFlight& flight, const RowResult& outcome, const StepResult& result);
  void deliver(Sequence& sequence, Update update);
  void stop(Sequence& sequence);
  void preempt(Sequence& sequence);
  int get_max_running() const { return std::min(layout_.max_sequences, layout_.max_step_tokens); }
  void remove_finished();
  StepInFlight& in_flight(int age) { return in_flight_[(oldest_ + age) % in_flight_.size()]; }

  Layout layout_;
  SchedulerOptions options_;
  Cache cache_;
  Speculator speculator_;
  SchedulerStats totals_;

  std::unordered_map<RequestId, Sequence> sequences_;
  WaitingQueue waiting_;
  std::vector<Sequence*> running_;  ///< In order of admission.
  std::vector<Delivery> deliveries_;

  std::array<StepInFlight, Executor::kStepsInFlight> in_flight_;
  int oldest_ = 0;
  int steps_in_flight_ = 0;
  bool preemption_due_ = false;  ///< Admission needs a preemption, and so no step in flight.

  // The step being planned. These are members so that their memory is reused.
  Step step_;
  std::vector<RequestId> started_;
  int spare_tokens_ = 0;
  int spare_outputs_ = 0;
  std::vector<Sequence*> decoding_;
  std::vector<Sequence*> prefilling_;
  std::vector<Sequence*> leaders_;  ///< Those with known tokens that are not yet computed.
  int mask_count_ = 0;              ///< Until they are filled in.
  std::vector<uint32_t> masks_;
  std::vector<MaskJob> mask_jobs_;
};

}  // namespace treadle
