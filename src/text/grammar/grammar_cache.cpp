#include "text/grammar/grammar_cache.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "text/grammar/work_budget.h"

namespace treadle::grammar {
namespace {

constexpr size_t kMaxEntryCount = 256;
constexpr size_t kMaxTotalBytes = 256 << 20;

}  // namespace

/// Owned by the calls that wait for it. The last to return stops and joins the thread.
struct GrammarCache::Job {
  std::string key;
  std::optional<Result> result;
  std::jthread thread;
};

std::shared_ptr<const Grammar> GrammarCache::get_or_compile(const std::string& key,
                                                            CompileFunction compile,
                                                            const std::stop_token& stop_token) {
  const Result result = wait_for_result(key, std::move(compile), stop_token);
  if (result.error) std::rethrow_exception(result.error);
  return result.grammar;
}

bool GrammarCache::contains_grammar(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  return entry != entries_.end() && entry->result.grammar;
}

int GrammarCache::count_waiters(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  const auto job = jobs_.find(key);
  return job == jobs_.end() ? 0 : static_cast<int>(job->second.use_count());
}

GrammarCache::Result GrammarCache::wait_for_result(const std::string& key, CompileFunction compile,
                                                   const std::stop_token& stop_token) {
  throw_if_cancelled(stop_token);
  std::shared_ptr<Job> job;  // Destroyed after `lock`, because its thread takes the mutex.
  std::unique_lock lock(mutex_);
  if (const auto entry = std::ranges::find(entries_, key, &Entry::key); entry != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->result;
  }
  std::erase_if(jobs_, [](const auto& item) { return item.second.expired(); });
  job = jobs_[key].lock();
  if (!job) {
    job = std::make_shared<Job>(key);
    job->thread = std::jthread(
        [this, &job = *job, compile = std::move(compile)](const std::stop_token& job_stop_token) {
          run_job(job, compile, job_stop_token);
        });
    jobs_[key] = job;
  }
  job_finished_.wait(lock, stop_token, [&] { return job->result.has_value(); });
  throw_if_cancelled(stop_token);
  return *job->result;
}

void GrammarCache::run_job(Job& job, const CompileFunction& compile,
                           const std::stop_token& stop_token) {
  Result result;
  bool is_cacheable = true;
  try {
    result = compile(stop_token);
  } catch (const InvalidArgument&) {
    result.error = std::current_exception();
  } catch (...) {
    result.error = std::current_exception();
    is_cacheable = false;
  }
  const std::scoped_lock lock(mutex_);
  try {
    if (is_cacheable) insert_entry(job.key, result);
  } catch (const std::bad_alloc&) {
    result = {.error = std::current_exception()};
  }
  job.result = std::move(result);
  job_finished_.notify_all();
}

void GrammarCache::insert_entry(const std::string& key, const Result& result) {
  if (result.bytes + key.size() > kMaxTotalBytes) return;
  std::erase_if(entries_, [&](const Entry& entry) { return entry.key == key; });
  entries_.emplace_front(key, result);
  size_t entry_count = 0;
  size_t total_bytes = 0;
  std::erase_if(entries_, [&](const Entry& entry) {
    total_bytes += entry.key.size() + entry.result.bytes;
    return ++entry_count > kMaxEntryCount || total_bytes > kMaxTotalBytes;
  });
}

}  // namespace treadle::grammar
