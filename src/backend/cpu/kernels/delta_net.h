#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/kernels/kv_store.h"
#include "base/thread_pool.h"

namespace treadle::cpu {

struct DeltaShape {
  static constexpr int kMaxSize = 128;
  static constexpr int kMaxTaps = 8;
  static constexpr int kPadding = 16;  ///< Floats that a few scalars take, to keep alignment.

  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;    ///< A multiple of 64, up to kMaxSize.
  int value_size = 0;  ///< Likewise.
  int taps = 0;

  int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  /// What a value head takes of one token: a query, a key, a value, a decay and a strength.
  int line_floats() const { return 2 * key_size + value_size + kPadding; }
  /// What one layer keeps in one slot. For each value head: its matrix, lines and a position.
  size_t state_floats() const {
    const size_t lines = taps - 1 + kMaxDrafts;
    return value_heads * (key_size * value_size + lines * line_floats() + kPadding);
  }
};

/// The gated delta rule for the rows of a step, from the convolution to the gated norm.
struct DeltaNet {
  DeltaShape shape;
  std::span<const KvRow> rows;
  const float* inputs = nullptr;  ///< [tokens, input_stride]: the channels, then the output gates.
  size_t input_stride = 0;
  const float* controls = nullptr;  ///< [tokens, control_stride]: the decays, then the strengths.
  size_t control_stride = 0;
  float* output = nullptr;  ///< [tokens, value_heads, value_size]

  float* states = nullptr;  ///< [slots, slot_stride], which begins with this layer's state.
  size_t slot_stride = 0;

  const float* convolution = nullptr;  ///< [taps, channels]
  const float* decay_rates = nullptr;
  const float* decay_bias = nullptr;
  const float* norm_weight = nullptr;
  float norm_epsilon = 0;
};

/// One recurrence serves prompts and decoding, so a token's output has the same bits in any chunk
/// or batch. Keeps the state as `Row` says, and throws if a row starts where it cannot resume.
void run_delta_net(const DeltaNet& net, ThreadPool& pool);

}  // namespace treadle::cpu
