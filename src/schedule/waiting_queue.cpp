#include "schedule/waiting_queue.h"

#include <algorithm>
#include <tuple>

#include "base/integers.h"

namespace treadle {
namespace {

/// Choices that run together share their prompt's pages, so a usual `n` is never split.
constexpr int kMaxQuantum = 16;

}  // namespace

WaitingQueue::WaitingQueue(int max_running)
    : quantum_(std::clamp(max_running / 4, 1, kMaxQuantum)) {}

std::shared_ptr<GroupState> WaitingQueue::make_group(int tenant) {
  return std::make_shared<GroupState>(&tenants_[tenant], next_ticket_++);
}

void WaitingQueue::update_group(GroupState& group, const auto& modify) {
  const auto get_key = [&] { return std::pair(group.running_count / quantum_, group.ticket); };
  if (!group.ready.empty()) group.tenant->ready_groups.erase(get_key());
  ready_count_ -= static_cast<int>(group.ready.size());
  modify();
  ready_count_ += static_cast<int>(group.ready.size());
  if (!group.ready.empty()) group.tenant->ready_groups.emplace(get_key(), &group);
}

Sequence* WaitingQueue::front() const {
  const Tenant* first = nullptr;
  for (const auto& [index, tenant] : tenants_) {
    if (tenant.blocked || tenant.ready_groups.empty()) continue;
    if (first == nullptr || std::tie(tenant.running_count, tenant.last_admission) <
                                std::tie(first->running_count, first->last_admission)) {
      first = &tenant;
    }
  }
  return first == nullptr ? nullptr : first->ready_groups.begin()->second->ready.begin()->second;
}

void WaitingQueue::push(Sequence& sequence) {
  GroupState& group = *sequence.group;
  update_group(group, [&] { group.ready.emplace_hint(group.ready.end(), sequence.id, &sequence); });
}

void WaitingQueue::erase(Sequence& sequence) {
  GroupState& group = *sequence.group;
  if (group.ready.contains(sequence.id)) {
    return update_group(group, [&] { group.ready.erase(sequence.id); });
  }
  const auto entry = std::ranges::find(followers_, &sequence, &Follower::sequence);
  --entry->leader->followers;
  --group.tenant->follower_count;
  followers_.erase(entry);
}

void WaitingQueue::mark_running(Sequence& sequence) {
  GroupState& group = *sequence.group;
  ++group.tenant->running_count;
  group.tenant->last_admission = next_ticket_++;
  update_group(group, [&] {
    group.ready.erase(sequence.id);
    ++group.running_count;
    // A sequence that resumes after a preemption keeps its request's position.
    const bool is_new = !sequence.cached_tokens;
    // A turn is whole prompts: the cache could lose a prompt before its request's next turn.
    const int turn_size = round_up(quantum_, sequence.request->n);
    if (is_new && ++group.admission_count % turn_size == 0 && !group.ready.empty()) {
      group.ticket = next_ticket_++;
    }
  });
}

void WaitingQueue::mark_stopped(Sequence& sequence) {
  GroupState& group = *sequence.group;
  --group.tenant->running_count;
  update_group(group, [&] { --group.running_count; });
}

void WaitingQueue::follow(Sequence& sequence, Sequence& leader, int position) {
  erase(sequence);
  followers_.push_back({&sequence, &leader, position});
  ++leader.followers;
  ++sequence.group->tenant->follower_count;
}

void WaitingQueue::wake(Sequence& leader) {
  if (leader.followers == 0) return;
  leader.followers -= std::erase_if(followers_, [&](const Follower& entry) {
    if (entry.leader != &leader || (leader.lease && leader.computed < entry.position)) return false;
    --entry.sequence->group->tenant->follower_count;
    push(*entry.sequence);
    return true;
  });
}

Sequence* WaitingQueue::find_victim(std::span<Sequence* const> running,
                                    const Tenant* tenant) const {
  const auto get_rank = [&](const Sequence& sequence) {
    return std::tuple(sequence.group->tenant->running_count, count_other_quanta(sequence),
                      sequence.id);
  };
  Sequence* victim = nullptr;
  for (Sequence* sequence : running) {
    if (tenant != nullptr && sequence->group->tenant != tenant) continue;
    if (victim == nullptr || get_rank(*sequence) > get_rank(*victim)) victim = sequence;
  }
  return victim;
}

WaitingQueue::Excess WaitingQueue::find_excess(std::span<Sequence* const> running,
                                               const Sequence& waiting) const {
  const GroupState& group = *waiting.group;
  Sequence* victim = find_victim(running);
  if (victim == nullptr) return {};
  int count = victim->group->tenant->running_count - (group.tenant->running_count + 1);
  if (count > 0) return {victim, count};
  if (victim->group->tenant != group.tenant) victim = find_victim(running, group.tenant);
  if (victim == nullptr) return {};
  count = victim->group->running_count - (group.running_count / quantum_ + 1) * quantum_;
  return count > 0 ? Excess{victim, count} : Excess{};
}

}  // namespace treadle
