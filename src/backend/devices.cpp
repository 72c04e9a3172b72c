#include "backend/devices.h"

#include "backend/cpu/backend.h"
#include "base/error.h"
#ifdef TREADLE_CUDA
#include "backend/cuda/backend.h"
#endif
#ifdef TREADLE_MLX
#include "backend/mlx/backend.h"
#endif

namespace treadle {

Device resolve_device(Device wanted) {
#ifndef TREADLE_MLX
  if (wanted == Device::mlx) fail("cannot use MLX: this build has no MLX back end");
#endif
  if (wanted == Device::cpu || wanted == Device::mlx) return wanted;
#ifdef TREADLE_CUDA
  const std::optional<std::string> obstacle = cuda::why_unavailable();
#else
  const std::optional<std::string> obstacle = "this build has no CUDA back end";
#endif
  if (obstacle && wanted == Device::cuda) fail("cannot use CUDA: {}", *obstacle);
  return obstacle ? Device::cpu : Device::cuda;
}

std::unique_ptr<Executor> make_executor(Device device, const ModelSpec& spec,
                                        const ExecutorOptions& options) {
  device = resolve_device(device);
#ifdef TREADLE_CUDA
  if (device == Device::cuda) return cuda::make_executor(spec, options);
#endif
#ifdef TREADLE_MLX
  if (device == Device::mlx) return mlx::make_executor(spec, options);
#endif
  return cpu::make_executor(spec, options);
}

Layout plan_executor(Device device, const ModelSpec& spec, const ExecutorOptions& options) {
  device = resolve_device(device);
#ifdef TREADLE_CUDA
  if (device == Device::cuda) return cuda::plan_executor(spec, options);
#endif
#ifdef TREADLE_MLX
  if (device == Device::mlx) return mlx::plan_executor(spec, options);
#endif
  return cpu::plan_executor(spec, options);
}

}  // namespace treadle
