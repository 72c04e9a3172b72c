#include "server/worker_pool.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <tuple>
#include <utility>

namespace treadle {

namespace asio = boost::asio;

WorkerPool::WorkerPool(asio::io_context& network, int threads_per_tenant, int tenant_count)
    : network_(network),
      threads_per_tenant_(threads_per_tenant),
      idle_thread_count_(threads_per_tenant + (tenant_count > 1 ? 1 : 0)),
      threads_(idle_thread_count_) {}

void WorkerPool::post(int tenant, std::weak_ptr<Job> job) {
  queues_[tenant].jobs.push_back(std::move(job));
  start_jobs();
}

WorkerPool::TenantQueue* WorkerPool::find_next_queue() {
  TenantQueue* next = nullptr;
  for (auto& [tenant, queue] : queues_) {
    if (queue.jobs.empty() || queue.running_count == threads_per_tenant_) continue;
    if (next == nullptr || std::tie(queue.running_count, queue.last_start) <
                               std::tie(next->running_count, next->last_start)) {
      next = &queue;
    }
  }
  return next;
}

void WorkerPool::start_jobs() {
  while (idle_thread_count_ > 0) {
    TenantQueue* queue = find_next_queue();
    if (queue == nullptr) return;
    std::shared_ptr<Job> job = queue->jobs.front().lock();
    queue->jobs.pop_front();
    if (!job) continue;

    --idle_thread_count_;
    ++queue->running_count;
    queue->last_start = ++start_count_;
    asio::post(threads_, [this, queue, job = std::move(job),
                          network = asio::make_work_guard(network_)]() mutable {
      job->run();
      asio::post(network.get_executor(), [this, queue, job = std::move(job)] {
        ++idle_thread_count_;
        --queue->running_count;
        job->complete();
        start_jobs();
      });
    });
  }
}

}  // namespace treadle
