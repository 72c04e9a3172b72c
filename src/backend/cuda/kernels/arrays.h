#pragma once

// How the forward pass lays out its arrays in device memory.

#include <cuda_runtime_api.h>

#include <bit>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "treadle/types.h"

namespace treadle::cuda {

/// A tile is 16 rows of a weight matrix, and a slab is 64 columns of weights or activations.
inline constexpr int kTileRows = 16;
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = kSlabColumns * sizeof(Bf16);

/// Up to this many tokens, activations are stored with no padding and experts share their input.
inline constexpr int kNarrowTokens = 8;

/// Activations as the tensor cores read them, so that loading is a plain copy: a slab of one token
/// is 128 bytes, whose 16-byte pieces are permuted by the token's place in its group.
struct Panel {
  Bf16* data = nullptr;
  int slab_stride = 0;
  int group_stride = 0;
  int group_shift = 0;  ///< A group is 2^group_shift tokens, at most 8.

  /// [slab, token, 64]. `tokens` is a multiple of 8.
  static Panel wide(Bf16* data, int tokens) {
    return {data, tokens * kSlabColumns, 8 * kSlabColumns, 3};
  }
  /// Wide, or for 1, 2, 4 or 8 tokens [group, slab, token, 64]: further groups can then follow.
  static Panel of(Bf16* data, int tokens, int columns) {
    if (tokens > kNarrowTokens) return wide(data, tokens);
    return {data, tokens * kSlabColumns, tokens * columns,
            std::countr_zero(static_cast<unsigned>(tokens))};
  }
  static Panel row_major(Bf16* data, int columns) { return {data, kSlabColumns, columns, 0}; }

  __host__ __device__ Bf16* at(int token, int column) const {
    const int place = token & ((1 << group_shift) - 1);
    return data + int64_t{column >> 6} * slab_stride +
           int64_t{token >> group_shift} * group_stride +
           (place * kSlabColumns + ((column & 63) ^ place << 3));
  }
};

/// An `affine` weight is a code times its group's scale, plus its group's offset.
enum class WeightFormat { bf16, mxfp4, affine };

enum class Codes { int4, int6, int8, fp8 };

/// A unit is one slab of one tile, stored as the registers that the 32 lanes of a warp hand to the
/// tensor cores. A lane's two rows are adjacent in the matrix, so that it ends up with a gate and
/// its `up`, or with both halves of a RoPE pair.
inline constexpr int kBf16UnitBytes = 2048;
inline constexpr int kMxfp4UnitBytes = 512 + 32;

/// An affine unit has its codes, and then for each group the BF16 scales and offsets of 16 rows.
__host__ __device__ constexpr int code_bytes(Codes codes) {
  return codes == Codes::int4 ? 512 : codes == Codes::int6 ? 768 : 1024;
}
inline constexpr int kGroupBytes = 64;
__host__ __device__ constexpr int affine_unit_bytes(Codes codes, int groups) {
  return code_bytes(codes) + groups * kGroupBytes;
}

/// In a slab.
__host__ __device__ constexpr int most_groups(Codes codes) {
  return codes == Codes::int6 || codes == Codes::int8 ? 4 : 2;
}

/// Codes are decoded 2^this times too small, and their scales make up for it.
constexpr int code_shift(Codes codes) {
  return codes == Codes::int4 ? 129 : codes == Codes::fp8 ? 120 : 0;
}

/// Tiles whose units alternate in memory, which keeps copies of small units long.
__host__ __device__ constexpr int bundle_tiles(WeightFormat format) {
  return format == WeightFormat::bf16 ? 1 : format == WeightFormat::affine ? 2 : 4;
}

/// MXFP4 and affine weights are decoded 2^32 times too small, which lets one BF16 multiply apply
/// any scale up to about 2^32. Sums are scaled back, exactly.
inline constexpr int kWeightShift = 32;
inline constexpr int kMxfp4LargestScale = 128 + kWeightShift;

/// Which of a warp's registers holds a weight.
struct FragmentPlace {
  int lane;
  int product;  ///< Of the slab's four.
  int index;    ///< Of the product's four registers. The odd ones have the odd row.

  __host__ __device__ FragmentPlace(int row, int column)
      : lane(row % kTileRows / 2 * 4 + column % 8 / 2),
        product(column % kSlabColumns / 16),
        index(column % 16 / 8 * 2 + row % 2) {}
};

/// A matrix, or a stack of them, padded with zeros to whole slabs and to a multiple of 4 tiles.
struct PackedMatrix {
  std::byte* data = nullptr;
  WeightFormat format = WeightFormat::bf16;
  int tiles = 0;  ///< Of each matrix. Tile numbers run on through a stack.
  int slabs = 0;
  Codes codes{};
  int groups = 0;        ///< In a slab of an affine matrix: 1, 2 or 4.
  int affine_bytes = 0;  ///< Of a unit.
  /// If set, column c multiplies input `input_order[c]`.
  const int* input_order = nullptr;

  __host__ __device__ int rows() const { return tiles * kTileRows; }
  __host__ __device__ int columns() const { return slabs * kSlabColumns; }
  int unit_bytes() const { return unit_bytes_as(format); }
  int64_t bytes_each() const { return int64_t{tiles} * slabs * unit_bytes(); }

  /// Kernels know the format as a constant.
  __host__ __device__ int unit_bytes_as(WeightFormat known) const {
    using enum WeightFormat;
    return known == bf16 ? kBf16UnitBytes : known == mxfp4 ? kMxfp4UnitBytes : affine_bytes;
  }

  template <WeightFormat kFormat>
  __host__ __device__ std::byte* unit(int tile, int slab) const {
    constexpr int kBundle = bundle_tiles(kFormat);
    return data + ((int64_t{tile / kBundle} * slabs + slab) * kBundle + tile % kBundle) *
                      unit_bytes_as(kFormat);
  }

  /// Columns `column` and `column + 1` of a BF16 matrix; `column` is even.
  __host__ __device__ uint32_t* pair(int row, int column) const {
    const FragmentPlace at(row, column);
    auto* words = reinterpret_cast<uint32_t*>(
        unit<WeightFormat::bf16>(row / kTileRows, column / kSlabColumns));
    return words + (at.product * 32 + at.lane) * 4 + at.index;
  }
};

/// The residual stream, together with what the next block's RMS norm needs from it.
///
/// The norm's factor is one number per token, so it commutes with the matrix that follows: blocks
/// multiply `weighted` and scale their sums. No kernel has to see a whole token first.
struct Residual {
  float* values = nullptr;   ///< [tokens, width]
  float* squares = nullptr;  ///< [tokens, width / 16]: sums of squares, tile by tile.
  Panel weighted;            ///< values * norm_weight
  const float* norm_weight = nullptr;
  int width = 0;  ///< Padded to whole slabs.
};

/// What gives a token's RMS factor.
struct NormInput {
  const float* squares = nullptr;
  int tiles = 0;
  float inverse_width = 0;
  float epsilon = 0;
};

/// One layer's keys and values. Strides are in bytes.
struct KvView {
  std::byte* keys = nullptr;
  std::byte* scratch_keys = nullptr;  ///< Page -1 - n is page n here.
  int64_t value_offset = 0;           ///< From a key to its value.
  int page_stride = 0;
  int head_stride = 0;
  int position_stride = 0;
  int page_shift = 0;  ///< A page is 2^page_shift positions, at least 16.
  bool fp8 = false;

  __host__ __device__ std::byte* key(int page, int head, int position_in_page) const {
    return (page >= 0 ? keys : scratch_keys) + int64_t{page >= 0 ? page : ~page} * page_stride +
           (head * head_stride + position_in_page * position_stride);
  }
};

/// A token's place in the cache is page * page size + position in the page, or this.
inline constexpr int kNotCached = INT_MIN;

/// Where one array lies in the block that the host uploads for a step.
struct alignas(8) Extent {
  int offset = 0;
  int size = 0;
};

/// An array whose place and size are read on the device, so that a graph can serve many steps.
template <class T>
struct StepArray {
  const std::byte* block = nullptr;
  int index = 0;  ///< Of its Extent, in the table at the start of the block.

  __host__ __device__ Extent extent() const {
    return reinterpret_cast<const Extent*>(block)[index];
  }
  const int* size_address() const { return &reinterpret_cast<const Extent*>(block)[index].size; }
  __host__ __device__ int size() const { return extent().size; }
  __host__ __device__ const T* data() const {
    return reinterpret_cast<const T*>(block + extent().offset);
  }
};

}  // namespace treadle::cuda
