#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "schedule/sequence.h"

namespace treadle {

/// The scheduler's state for one API key.
struct Tenant {
  int running_count = 0;
  int follower_count = 0;
  uint64_t last_admission = 0;  ///< The ticket at its latest admission.
  /// The groups that have ready sequences, by the quanta that they run and then by ticket.
  std::map<std::pair<int, uint64_t>, GroupState*> ready_groups;

  int64_t last_prefill_step = 0;  ///< The latest step in which its prompts came first.
  int64_t prefill_backlog = 0;    ///< Prompt tokens that are admitted but not yet planned.
  bool blocked = false;           ///< It can admit nothing more in the step being planned.
};

/// The scheduler's state for one RequestGroup.
struct GroupState {
  Tenant* tenant = nullptr;
  uint64_t ticket = 0;  ///< Its position in the queue. Renewed after each of its turns.
  int running_count = 0;
  int admission_count = 0;
  std::map<RequestId, Sequence*> ready;
};

/// The sequences that are not running, in a fair order.
///
/// The tenant with the fewest running sequences comes first. Its requests are first come, first
/// served, but one that runs a quantum of choices yields to those that run fewer. A request with
/// many prompts takes turns with the requests behind it. A sequence that shares a prefix with a
/// running one is set aside, as its follower, until that prefix has been computed.
class WaitingQueue {
 public:
  explicit WaitingQueue(int max_running);

  std::shared_ptr<GroupState> make_group(int tenant);
  std::map<int, Tenant>& tenants() { return tenants_; }
  int size() const { return ready_count_ + static_cast<int>(followers_.size()); }

  /// The next sequence to admit among the tenants that are not blocked, or null.
  Sequence* front() const;
  void push(Sequence& sequence);
  void erase(Sequence& sequence);
  /// Removes a ready sequence, and counts it as running until `mark_stopped`.
  void mark_running(Sequence& sequence);
  void mark_stopped(Sequence& sequence);

  /// Sets a ready sequence aside until `leader` has computed `position` positions.
  void follow(Sequence& sequence, Sequence& leader, int position);
  /// Brings back the followers for which `leader` has got far enough, or all if it has stopped.
  void wake(Sequence& leader);

  /// The sequence to preempt first: the youngest, of the request with the most quanta running, of
  /// the tenant with the most sequences running. If `tenant` is not null, only its own are
  /// candidates. Null if there is no candidate.
  Sequence* find_victim(std::span<Sequence* const> running, const Tenant* tenant = nullptr) const;
  /// The running sequences by which a tenant or request exceeds its fair share.
  struct Excess {
    Sequence* victim = nullptr;  ///< The first to preempt. Null if there is no excess.
    int count = 0;
  };
  /// The largest excess beside the share of `waiting`. Exchanging its victim for `waiting` never
  /// makes an excess in the other direction.
  Excess find_excess(std::span<Sequence* const> running, const Sequence& waiting) const;

 private:
  struct Follower {
    Sequence* sequence;
    Sequence* leader;
    int position;
  };

  /// Calls `modify`, and moves `group` to its new position in its tenant's `ready_groups`.
  void update_group(GroupState& group, const auto& modify);
  /// The whole quanta that a sequence's group runs besides that sequence.
  int count_other_quanta(const Sequence& running) const {
    return (running.group->running_count - 1) / quantum_;
  }

  int quantum_;
  uint64_t next_ticket_ = 1;
  int ready_count_ = 0;
  std::map<int, Tenant> tenants_;
  std::vector<Follower> followers_;
};

}  // namespace treadle
