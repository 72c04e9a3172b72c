#include "backend/cuda/kernels/pack.h"

#include <cuda_fp16.h>

#include "backend/cuda/kernels/weight_formats.cuh"
#include "backend/cuda/runtime/device.h"
#include "base/integers.h"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 256;

__device__ float element(const PackParams& p, int row, int column) {
  const int index =
      p.source == PackParams::Source::dense ? row * p.columns + column : column * p.rows + row;
  if (p.dtype == DType::f32) return reinterpret_cast<const float*>(p.data)[index];
  if (p.dtype == DType::f16) return __half2float(reinterpret_cast<const __half*>(p.data)[index]);
  return __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(p.data)[index]);
}

/// A thread for each pair of columns in each row.
__global__ void pack_dense(const PackParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / (p.columns / 2);
  const int column = index % (p.columns / 2) * 2;
  if (row >= p.rows) return;
  *p.target.pair(p.map(p.first_row + row), p.first_column + column) =
      pack_bf16(element(p, row, column), element(p, row, column + 1));
}

/// A thread for each word: 2 rows, and 4 of 16 columns.
__global__ void pack_mxfp4_values(const PackParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / (p.columns / 4) * 2;
  const int product = index % (p.columns / 4) / 4;
  const int quarter = index % 4;
  if (row >= p.rows) return;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const auto pair = static_cast<uint32_t>(
        p.data[(row + i % 2) * (p.columns / 2) + product * 8 + i / 2 * 4 + quarter]);
    word |= encode_mxfp4(pair & 15, i) | encode_mxfp4(pair >> 4, i) << 16;
  }
  const int target_row = p.map(p.first_row + row);
  auto* words = reinterpret_cast<uint32_t*>(
      p.target.unit<WeightFormat::mxfp4>(target_row / kTileRows, product / 4));
  words[(target_row % kTileRows / 2 * 4 + quarter) * 4 + product % 4] = word;
}

__global__ void pack_mxfp4_scales(const PackParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / (p.columns / 32);
  const int run = index % (p.columns / 32);
  if (row >= p.rows) return;
  const int target_row = p.map(p.first_row + row);
  std::byte* unit = p.target.unit<WeightFormat::mxfp4>(target_row / kTileRows, run / 2);
  unit[mxfp4_scale_offset(target_row, run % 2)] =
      std::byte{encode_mxfp4_scale(static_cast<int>(p.data[index]))};
}

/// A thread for each pair of columns in each row. The target starts as zeros.
__global__ void pack_codes(const PackParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index / (p.columns / 2) >= p.rows) return;
  const int row = p.map(p.first_row + index / (p.columns / 2));
  const int column = index % (p.columns / 2) * 2;
  const uchar2 values = reinterpret_cast<const uchar2*>(p.data)[index];
  const FragmentPlace at(row, column);
  std::byte* unit = p.target.unit<WeightFormat::affine>(row / kTileRows, column / kSlabColumns);
  encode(p.target.codes, at, values.x - p.zero, values.y - p.zero, [&](int word, uint32_t bits) {
    atomicOr(reinterpret_cast<uint32_t*>(unit + word_offset(p.target.codes, at.lane, word)), bits);
  });
}

/// A thread for each group in each row.
__global__ void pack_terms(const PackParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int groups = p.columns * p.target.groups / kSlabColumns;
  if (index / groups >= p.rows) return;
  const int row = p.map(p.first_row + index / groups);
  const int group = index % groups;
  const ushort2 terms = reinterpret_cast<const ushort2*>(p.data)[index];
  auto* target = reinterpret_cast<uint16_t*>(
      p.target.unit<WeightFormat::affine>(row / kTileRows, group / p.target.groups) +
      terms_offset(p.target.codes, FragmentPlace(row, 0).lane, group % p.target.groups));
  target[row % 2] = terms.x;
  target[2 + row % 2] = terms.y;
}

}  // namespace

void run_pack(cudaStream_t stream, const PackParams& params) {
  using enum PackParams::Source;
  const auto run = [&](auto kernel, int weights_per_thread) {
    const int64_t threads = int64_t{params.rows} * params.columns / weights_per_thread;
    kernel<<<ceil_div(threads, kThreads), kThreads, 0, stream>>>(params);
    check(cudaGetLastError());
  };
  if (params.source == mxfp4_values) return run(pack_mxfp4_values, 8);
  if (params.source == mxfp4_scales) return run(pack_mxfp4_scales, 32);
  if (params.source == codes) return run(pack_codes, 2);
  if (params.source == terms) return run(pack_terms, kSlabColumns / params.target.groups);
  run(pack_dense, 2);
}

}  // namespace treadle::cuda
