#pragma once

#include <mlx/ops.h>

#include <cstdint>
#include <future>
#include <string>
#include <utility>

namespace treadle::mlx {

namespace mx = ::mlx::core;

void enqueue(std::packaged_task<void()> task);

/// An MLX stream belongs to the thread that made it, so one thread makes and evaluates every graph
/// in the process. It runs tasks in order.
template <class Task>
auto on_mlx_thread(Task task) {
  std::packaged_task<decltype(task())()> packaged(std::move(task));
  auto result = packaged.get_future();
  enqueue(std::packaged_task<void()>(std::move(packaged)));
  return result;
}

/// If not, this build of MLX runs on the CPU.
bool on_metal();
std::string device_description();
/// Bytes that MLX's device can still take.
int64_t device_memory();

/// An array for the host to fill, which unified memory allows.
mx::array allocate(mx::Shape shape, mx::Dtype dtype);

/// A view of `count` entries along one axis.
mx::array span_of(const mx::array& array, int axis, int first, int count);

}  // namespace treadle::mlx
