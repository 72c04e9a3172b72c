#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "text/grammar.h"

namespace treadle::grammar {

/// An LRU cache of compiled grammars and of InvalidArgument errors. Thread-safe.
class GrammarCache {
 public:
  struct Result {
    std::shared_ptr<const Grammar> grammar;  ///< Null if there is an error.
    size_t bytes = 0;
    std::exception_ptr error;
  };
  using CompileFunction = std::function<Result(const std::stop_token&)>;

  /// Returns the cached grammar, or else waits for `compile`, which runs on a thread of its own and
  /// must own its arguments. Concurrent calls with one key share that run, which is stopped when
  /// none of them waits for it any longer. Throws Error once `stop_token` is stopped.
  std::shared_ptr<const Grammar> get_or_compile(const std::string& key, CompileFunction compile,
                                                const std::stop_token& stop_token);
  bool contains_grammar(const std::string& key) const;
  /// The calls to `get_or_compile` that are waiting for `key`.
  int count_waiters(const std::string& key) const;

 private:
  struct Entry {
    std::string key;
    Result result;
  };
  struct Job;

  Result wait_for_result(const std::string& key, CompileFunction compile,
                         const std::stop_token& stop_token);
  void run_job(Job& job, const CompileFunction& compile, const std::stop_token& stop_token);
  void insert_entry(const std::string& key, const Result& result);

  mutable std::mutex mutex_;
  std::condition_variable_any job_finished_;
  std::list<Entry> entries_;  ///< Most recently used first.
  std::map<std::string, std::weak_ptr<Job>> jobs_;
};

}  // namespace treadle::grammar
