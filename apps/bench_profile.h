#pragma once

#include <optional>
#include <random>

#include "bench_workload.h"

namespace treadle {

struct ProfileOutput {
  bool json = false;
  std::optional<double> peak_gb_s;  ///< Gives each kernel's memory floor.
};

/// Prints where the time goes, kernel by kernel, in the workload's prefill and in one of its decode
/// steps. It drives the executor itself, so no engine may own that yet.
void profile(Executor& executor, const Workload& workload, const ProfileOutput& output,
             std::mt19937& random);

}  // namespace treadle
