// Which waiting sequences start, and which first let another compute a prefix that they share.

#include <algorithm>
#include <utility>

#include "schedule/scheduler.h"

namespace treadle {
namespace {

/// How far two sequences agree, up to `limit`, given that the cache holds `hit` for the first.
int common_length(const Sequence& sequence, const Hit& hit, const Sequence& other, int limit,
                  int page_size) {
  // Sharing a page means sharing all that comes before it.
  const int pages = hit.resume / page_size;
  const Lease& lease = *other.lease;
  const bool agree = pages == 0
                         ? sequence.request->cache_partition == other.request->cache_partition
                         : lease.shared >= pages && lease.pages[pages - 1] == hit.pages[pages - 1];
  if (!agree) return 0;
  const auto mine = sequence.get_tokens().first(limit).subspan(hit.resume);
  const auto theirs = std::span(other.tokens).subspan(hit.resume);
  return hit.resume + static_cast<int>(std::ranges::mismatch(mine, theirs).in1 - mine.begin());
}

/// Whether a sequence is sure to end soon, so that it delays no other for long.
bool is_short(const Sequence& sequence) {
  constexpr int kMaxOutputTokens = 256;
  return sequence.limit - sequence.prompt_length <= kMaxOutputTokens;
}

void add_snapshot_point(Sequence& sequence, int position) {
  auto& points = sequence.snapshot_points;
  const auto place = std::ranges::lower_bound(points, position);
  if (place == points.end() || *place != position) points.insert(place, position);
}

}  // namespace

/// An estimate of the pages that preempting the selected running sequences would free, their
/// reserve included. The choices of a prompt share its pages, and a cached prefix may be shared.
int Scheduler::count_own_pages(const auto& is_selected) const {
  int page_count = 0;
  for (const Sequence* sequence : running_) {
    if (!is_selected(*sequence)) continue;
    const bool shares_prompt = options_.prefix_caching && sequence->request->n > 1;
    const int shared_length = shares_prompt ? sequence->prompt_length : *sequence->cached_tokens;
    page_count += growth_pages(*sequence) - shared_length / layout_.page_size;
  }
  return page_count;
}

void Scheduler::admit() {
  preemption_due_ = false;
  if (waiting_.size() == 0) return;
  for (auto& [index, tenant] : waiting_.tenants()) tenant.blocked = false;
  int reserve = survey_running();
  bool admits_only_short = false;

  while (Sequence* next = waiting_.front()) {
    Sequence& sequence = *next;
    Tenant& tenant = *sequence.group->tenant;
    const bool has_backlog = tenant.prefill_backlog >= std::max(spare_tokens_, 1);
    const bool has_slot = std::ssize(running_) < get_max_running();
    tenant.blocked = tenant.follower_count >= layout_.max_sequences;
    if (tenant.blocked) continue;

    // Even if none can start, followers must be found before their leader passes the fork.
    std::optional<Hit> hit;
    if ((has_slot && !has_backlog) || !leaders_.empty()) {
      // The last token always runs, to give the logits.
      hit = cache_.find(sequence.prefix(sequence.length() - 1), sequence.scored());
      if (follow_leader(sequence, *hit)) continue;
    }
    tenant.blocked = has_backlog || (admits_only_short && !is_short(sequence));
    if (tenant.blocked) continue;

    const int growth = growth_pages(sequence) - cache_.pages_for(sequence.length());
    auto lease = has_slot ? cache_.open(*hit, sequence.length(), reserve + growth) : std::nullopt;
    if (!lease) {
      const int missing_page_count =
          has_slot ? cache_.count_missing_pages(*hit, sequence.length(), reserve + growth) : 0;
      if (preempt_for(sequence, missing_page_count)) {
        reserve = survey_running();
        continue;
      }
      if (preemption_due_ || missing_page_count == 0) return;
      // Other tenants go on while this one waits for pages. Once it runs nothing, they start only
      // short sequences, and none if the end of those is all that it waits for.
      tenant.blocked = true;
      if (tenant.running_count > 0) continue;
      if (missing_page_count <= count_own_pages(is_short)) return;
      admits_only_short = true;
      continue;
    }
    reserve += growth;
    start(sequence, *hit, std::move(*lease));
    tenant.prefill_backlog += sequence.length() - hit->resume;
  }
}

/// Sets `leaders_` and each tenant's backlog. Returns the pages that running sequences have in
/// reserve.
int Scheduler::survey_running() {
  for (auto& [index, tenant] : waiting_.tenants()) tenant.prefill_backlog = 0;
  for (const Sequence* sequence : prefilling_) {
    sequence->group->tenant->prefill_backlog += sequence->length() - sequence->planned;
  }
  int reserve = 0;
  leaders_.clear();
  for (Sequence* sequence : running_) {
    if (sequence->finished) continue;
    reserve += std::max<int>(growth_pages(*sequence) - std::ssize(sequence->lease->pages), 0);
    if (options_.prefix_caching && sequence->computed + 1 < sequence->length()) {
      leaders_.push_back(sequence);
    }
  }
  return reserve;
}

/// Preempts one sequence of a tenant or request that exceeds its fair share beside that of
/// `waiting`, and returns whether it did.
bool Scheduler::preempt_for(const Sequence& waiting, int missing_page_count) {
  const auto [victim, excess_count] = waiting_.find_excess(running_, waiting);
  if (victim == nullptr) return false;
  if (std::ranges::contains(step_.admissions, victim->lease->rings.slot, &Admission::slot)) {
    return false;
  }
  if (missing_page_count > 0) {
    const bool same_tenant = victim->group->tenant == waiting.group->tenant;
    const auto count_pages_like = [&](const Sequence& member) {
      return count_own_pages([&](const Sequence& other) {
        return same_tenant ? other.group == member.group
                           : other.group->tenant == member.group->tenant;
      });
    };
    // The excess must free enough, and its owner must keep as many pages as the other would have.
    const int64_t page_count = count_pages_like(*victim);
    const int running_count =
        same_tenant ? victim->group->running_count : victim->group->tenant->running_count;
    if (page_count * excess_count / running_count < missing_page_count ||
        page_count - missing_page_count < count_pages_like(waiting) + missing_page_count) {
      return false;
    }
  }
  preemption_due_ = steps_in_flight_ > 0;
  if (preemption_due_) return false;
  for (auto* list : {&running_, &prefilling_}) std::erase(*list, victim);
  if (std::erase(decoding_, victim) > 0) {
    ++spare_tokens_;
    ++spare_outputs_;
  }
  preempt(*victim);
  return true;
}

/// How far past the position that it serves a snapshot may be taken.
int Scheduler::snapshot_reach() const { return cache_.is_recurrent() ? 0 : layout_.page_size; }

/// The pages that a sequence will hold when it has used up its reserve.
int Scheduler::growth_pages(const Sequence& sequence) const {
  const int length = sequence.length();
  return cache_.pages_for(length + std::min(options_.reserve_tokens, sequence.limit - length));
}

bool Scheduler::follow_leader(Sequence& sequence, const Hit& hit) {
  const int page_size = layout_.page_size;
  const int limit =
      cache_.shareable(std::min(sequence.length() - 1, sequence.scored()), sequence.prompt_length);
  // Each wait must be for a longer prefix than the last, so that none waits for ever.
  int best = std::max(hit.resume, sequence.awaited);
  Sequence* leader = nullptr;
  for (Sequence* other : leaders_) {
    if (best + page_size > limit) break;
    const int fork = cache_.shareable(common_length(sequence, hit, *other, limit, page_size),
                                      other->prompt_length);
    if (fork > best && fork > other->computed) {
      best = fork;
      leader = other;
    }
  }
  if (leader == nullptr) return false;
  const auto ready_at = promise_prefix(*leader, best);
  if (!ready_at) return false;
  sequence.awaited = best;
  waiting_.follow(sequence, *leader, *ready_at);
  return true;
}

/// Sees to it that others can resume at `position` of a leader. Returns how far the leader must get
/// before they can, or nothing if it is too late to take a snapshot there.
std::optional<int> Scheduler::promise_prefix(Sequence& leader, int position) {
  if (!cache_.takes_snapshots()) return position;
  const auto point = std::ranges::lower_bound(leader.snapshot_points, position);
  if (point != leader.snapshot_points.end() && *point - position <= snapshot_reach() &&
      (*point <= leader.planned || *point == leader.prompt_length)) {
    return *point;
  }
  if (position <= leader.planned) return std::nullopt;
  add_snapshot_point(leader, position);
  return position;
}

void Scheduler::start(Sequence& sequence, const Hit& hit, Lease lease) {
  waiting_.mark_running(sequence);
  sequence.planned = sequence.computed = hit.resume;
  sequence.snapshot_points.clear();
  if (cache_.takes_snapshots()) {
    // Requests have diverged where the cached pages end, and the next turn starts with this prompt.
    const int prompt = sequence.prompt_length;
    const int fork = cache_.shareable(lease.shared * layout_.page_size, prompt);
    for (const int point : {fork, cache_.turn_point(prompt)}) {
      if (point > hit.resume && point >= layout_.page_size) add_snapshot_point(sequence, point);
    }
  }
  if (!sequence.cached_tokens) {
    sequence.copy_request();
    started_.push_back(sequence.id);
    sequence.cached_tokens = hit.resume;
    totals_.prompt_tokens += sequence.prompt_length;
    totals_.cached_tokens += hit.resume;
  }
  step_.admissions.push_back(
      {lease.rings.slot, &sequence.sampling, sequence.tokens, sequence.prompt_length});
  sequence.lease = std::move(lease);

  running_.push_back(&sequence);
  prefilling_.push_back(&sequence);
  if (options_.prefix_caching) leaders_.push_back(&sequence);
}

}  // namespace treadle
