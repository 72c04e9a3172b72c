#pragma once

#include <optional>
#include <string>

#include "backend/devices.h"

namespace treadle::conformance {

inline std::string name_of(Device device) { return device == Device::cpu ? "cpu" : "cuda"; }

inline Device device_named(const std::string& name) {
  return name == "cpu" ? Device::cpu : name == "mlx" ? Device::mlx : Device::cuda;
}

/// Metal's kernels, and with them the order of sums, follow the shape of a step.
inline bool is_reproducible([[maybe_unused]] Device device) {
#ifdef __APPLE__
  return device != Device::mlx;
#else
  return true;
#endif
}

/// The reason to skip this device's tests, if there is one.
inline std::optional<std::string> why_absent(Device device) {
  try {
    resolve_device(device);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

/// MLX does not run every kind of block and matrix. tests/mlx checks which it refuses.
inline std::optional<std::string> why_refused(Device device, const ModelSpec& spec) {
  try {
    if (device == Device::mlx) plan_executor(device, spec, {});
    return std::nullopt;
  } catch (const Error& error) {
    if (std::string(error.what()).find("cannot run") == std::string::npos) throw;
    return error.what();
  }
}

}  // namespace treadle::conformance
