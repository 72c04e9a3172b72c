#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/cpu/kernels/rounded_panels.h"
#include "backend/cpu/kernels/scratch.h"
#include "base/thread_pool.h"

namespace treadle::cpu {

/// Consecutive outputs that are stored alike, as an even number of panels.
struct Section {
  PanelLayout layout;
  int first_output = 0;
  int panels = 0;
  size_t panel_bytes = 0;
  std::byte* data = nullptr;      ///< [matrices, panels]
  std::vector<int> input_order;   ///< If not empty, the input that each column multiplies.
  const Section* next = nullptr;  ///< The one that a step reads next. Idle threads fetch it.

  size_t matrix_bytes() const { return panels * panel_bytes; }
  std::byte* panel(int matrix, int index) const {
    return data + matrix * matrix_bytes() + index * panel_bytes;
  }
};

/// A stack of weight matrices. Outputs that pad the last section are zero.
struct PackedMatrix {
  int count = 1;
  int depth = 0;
  std::vector<Section> sections;
  std::vector<float> bias;  ///< [count, width], or empty.

  int width() const {
    int panels = 0;
    for (const Section& section : sections) panels += section.panels;
    return panels * kPanelWidth;
  }
  size_t matrix_bytes() const {
    size_t bytes = 0;
    for (const Section& section : sections) bytes += section.matrix_bytes();
    return bytes;
  }
};

/// g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset), with g at most `clamp` and u within
/// +-`clamp`. The cubic term makes the tanh form of GELU.
struct Gate {
  float alpha = 0;
  float clamp = 0;
  float up_offset = 0;
  float cubic = 0;
};

/// What becomes of a sum, once it has its bias.
enum class Epilogue {
  store,
  add,   ///< To what the output holds.
  gate,  ///< The first half of the sums gates the second, which gives half as many outputs.
};

struct Matmul {
  const PackedMatrix* weights = nullptr;
  std::span<const float* const> inputs;  ///< One row of `depth` for each token.
  /// Matrix i of the stack takes the tokens from group_ends[i - 1] to group_ends[i]. If this is
  /// empty, the first takes all.
  std::span<const int> group_ends;
  float* outputs = nullptr;  ///< [tokens, outputs], padding included.
  Epilogue epilogue = Epilogue::store;
  Gate gate;
};

/// What `multiply` keeps from call to call.
struct MatmulWorkspace {
  /// Integer weights take inputs of at least 15 bits, not 8.
  bool precise = false;
  const RoundedKernel* integer_kernel = integer_kernels().data();
  /// Without one, BF16 weights take float32.
  const RoundedKernel* bf16_kernel = bf16_kernels().empty() ? nullptr : bf16_kernels().data();

  /// Tokens that pass through one matrix together.
  struct Batch {
    int matrix = 0;
    int first_token = 0;
    int tokens = 0;
  };

  std::vector<Batch> batches;
  Scratch<std::byte> rounded;
  Scratch<float> reordered, ungated;
  Scratch<const float*> reordered_rows;
};

/// A token's outputs have the same bits whatever the other tokens and the number of threads.
void multiply(const Matmul& matmul, MatmulWorkspace& workspace, ThreadPool& pool);

}  // namespace treadle::cpu
