#pragma once

#include <vector>

#include "backend/cpu/kernels/rounded_panels.h"
#include "treadle/types.h"

namespace treadle::cpu {

/// What the BF16 instructions do, in loops that any processor runs.
inline constexpr RoundedKernel kPlainBf16{
    [](const float* inputs, int token, const RoundedInputs& rounded) {
      std::transform(inputs, inputs + rounded.depth,
                     reinterpret_cast<Bf16*>(rounded.data) + token * rounded.depth, Bf16::from);
    },
    [](const RoundedProduct& product) {
      const int depth = product.inputs.depth, run_outputs = product.run_panels * kPanelWidth;
      const auto* inputs =
          reinterpret_cast<const Bf16*>(product.inputs.data) + product.first_token * depth;
      for (int token = 0; token < product.tokens; ++token, inputs += depth) {
        float* sum = product.sums + token * product.sums_stride;
        for (int output = 0; output < 2 * run_outputs; ++output, ++sum) {
          const int lane = output % kPanelWidth;
          const auto* const weights =
              reinterpret_cast<const Bf16*>(product.runs[output / run_outputs]) +
              (output % run_outputs - lane) * depth + 2 * lane;
          *sum = 0;
          for (int k = 0; k < depth; ++k) {
            *sum += static_cast<float>(inputs[k]) *
                    static_cast<float>(weights[k / 2 * 2 * kPanelWidth + k % 2]);
          }
        }
      }
    }};

/// That, and this processor's own kernels.
inline std::vector<const RoundedKernel*> all_bf16_kernels() {
  std::vector kernels{&kPlainBf16};
  for (const RoundedKernel& kernel : bf16_kernels()) kernels.push_back(&kernel);
  return kernels;
}

}  // namespace treadle::cpu
