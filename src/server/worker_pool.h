#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>
#include <deque>
#include <functional>
#include <map>
#include <memory>

namespace treadle {

/// Runs jobs off the network thread, fairly between tenants. Only the network thread calls it.
///
/// The tenant with the fewest running jobs goes next. With several tenants there is one more thread
/// than any of them may use, so that one tenant's slow jobs never occupy every thread.
class WorkerPool {
 public:
  /// Neither function may throw.
  struct Job {
    std::move_only_function<void()> run;       ///< On a worker.
    std::move_only_function<void()> complete;  ///< Then on the network thread.
  };

  WorkerPool(boost::asio::io_context& network, int threads_per_tenant, int tenant_count);

  /// A job that is destroyed before it starts is never run.
  void post(int tenant, std::weak_ptr<Job> job);

 private:
  struct TenantQueue {
    std::deque<std::weak_ptr<Job>> jobs;
    int running_count = 0;
    uint64_t last_start = 0;
  };

  TenantQueue* find_next_queue();
  void start_jobs();

  boost::asio::io_context& network_;
  const int threads_per_tenant_;
  int idle_thread_count_;
  uint64_t start_count_ = 0;
  std::map<int, TenantQueue> queues_;
  boost::asio::thread_pool threads_;
};

}  // namespace treadle
