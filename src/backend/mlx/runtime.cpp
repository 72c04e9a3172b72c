#include "backend/mlx/runtime.h"

#include <mlx/memory.h>
#include <mlx/version.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/machine.h"

namespace treadle::mlx {
namespace {

/// How much of the machine's memory Metal lets the GPU keep.
int64_t working_set_bytes() {
  return std::get<size_t>(mx::device_info().at("max_recommended_working_set_size"));
}

class Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
  }

  void push(std::packaged_task<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    pushed_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    if (on_metal()) {
      // Memory that is not wired may be paged out between steps.
      mx::set_wired_limit(working_set_bytes());
      // Steps differ in shape, so freed buffers would otherwise pile up until memory ran out.
      mx::set_cache_limit(working_set_bytes() / 16);
    }
    while (true) pop()();
  }

  std::packaged_task<void()> pop() {
    std::unique_lock lock(mutex_);
    pushed_.wait(lock, [this] { return !tasks_.empty(); });
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::packaged_task<void()>> tasks_;
};

}  // namespace

void enqueue(std::packaged_task<void()> task) {
  // Never ended: at exit, its stream would outlive MLX's own static objects.
  static Worker& worker = *new Worker;
  worker.push(std::move(task));
}

bool on_metal() { return mx::default_device() == mx::Device::gpu; }

std::string device_description() {
  return fmt::format("MLX {} ({}, {})", mx::version(), on_metal() ? "Metal" : "CPU",
                     std::get<std::string>(mx::device_info().at("device_name")));
}

int64_t device_memory() {
  if (!on_metal()) return available_memory();
  return std::min(available_memory(),
                  working_set_bytes() - static_cast<int64_t>(mx::get_active_memory()));
}

mx::array allocate(mx::Shape shape, mx::Dtype dtype) {
  size_t bytes = dtype.size();
  for (const int size : shape) bytes *= size;
  return mx::array(mx::allocator::malloc(bytes), std::move(shape), dtype);
}

mx::array span_of(const mx::array& array, int axis, int first, int count) {
  mx::Shape start(array.ndim(), 0), stop = array.shape();
  start[axis] = first;
  stop[axis] = first + count;
  return mx::slice(array, std::move(start), std::move(stop));
}

}  // namespace treadle::mlx
