#pragma once

#include <initializer_list>
#include <vector>

#include "backend/cpu/kernels/matmul.h"
#include "base/machine.h"
#include "model/spec.h"

namespace treadle::cpu {

/// The packed output that each row of a checkpoint's matrix becomes.
struct Placement {
  int first = 0;
  int first_odd = 0;  ///< If not zero, the odd rows follow one another from here.

  int output(int row) const {
    return first_odd == 0 ? first + row : (row % 2 == 0 ? first : first_odd) + row / 2;
  }
};

/// Lays matrices out as panels in their stored precision, and owns their memory.
class Packer {
 public:
  enum class Rows { in_order, even_then_odd };

  /// Makes one matrix of the parts' rows, part after part. Its weights are not there until `read`.
  /// Parts may differ in encoding, where the rows so far are a multiple of 32.
  PackedMatrix add(std::initializer_list<Linear> parts, Rows order = Rows::in_order);

  /// Reads and packs all that has been added.
  void read(ThreadPool& pool);

 private:
  struct Pending {
    Matrix source;
    Placement placement;
    Section target;
  };

  std::byte* allocate(size_t bytes);

  std::vector<Pending> pending_;
  std::vector<LazyArray<std::byte>> slabs_;
  std::span<std::byte> unused_;
};

/// Widens the weights of one output, which makes a matrix of one part an embedding table.
void unpack_row(const PackedMatrix& matrix, int output, float* out);

}  // namespace treadle::cpu
