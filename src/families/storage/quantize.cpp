#include "families/storage/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>

#include "base/error.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

constexpr int kLanes =
    16;  ///< Sums are kept apart in so many, which lets compilers vectorise them.

/// A group's levels: weight = scale * (value - zero). A scale of zero marks a grid not yet chosen.
struct alignas(4) Grid {
  uint16_t scale_bits = 0;
  int16_t zero = 0;

  float scale() const { return std::bit_cast<_Float16>(scale_bits); }
};

uint16_t stored_scale(float scale) {
  return std::max<uint16_t>(1, std::bit_cast<uint16_t>(static_cast<_Float16>(scale)));
}

/// For magnitudes below 2^22.
float nearest(float x) {
  constexpr float kShift = 0x1.8p23F;
  return x + kShift - kShift;
}

float clamp(float x, float low, float high) { return std::min(std::max(x, low), high); }

/// The least and the greatest of zero and the weights. Not finite if a weight is not.
std::pair<float, float> range_of(std::span<const float> weights) {
  std::array<float, kLanes> low{}, high{}, nothing{};
  for (size_t start = 0; start < weights.size(); start += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      const float weight = weights[start + lane];
      low[lane] = weight < low[lane] ? weight : low[lane];
      high[lane] = weight > high[lane] ? weight : high[lane];
      nothing[lane] += weight * 0;
    }
  }
  return {std::ranges::min(low),
          std::ranges::max(high) + std::reduce(nothing.begin(), nothing.end())};
}

/// Tries a few narrowings of the range, which clip the largest weights for the sake of the others,
/// and keeps the one with the least squared error. Large weights count for more in it.
Grid fit_four_bits(std::span<const float> weights, float low, float high) {
  const float floor = (high - low) / 5;
  float best_gain = -1, best_scale = 0, best_zero = 0;
  for (const float steps : {14.6F, 15.0F, 15.4F, 15.8F, 16.3F, 16.9F}) {
    const float inverse = steps / (high - low);
    const float zero = clamp(nearest(7.5F - (low + high) / 2 * inverse), 0, 15);
    std::array<float, kLanes> products{}, squares{};
    for (size_t start = 0; start < weights.size(); start += kLanes) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) {
        const float weight = weights[start + lane];
        const float level = clamp(nearest(weight * inverse), -zero, 15 - zero);
        const float weighted = (floor + std::abs(weight)) * level;
        products[lane] += weighted * weight;
        squares[lane] += weighted * level;
      }
    }
    // The best scale for these levels, and by how much it lowers the error.
    const float product = std::reduce(products.begin(), products.end());
    const float scale = product / std::reduce(squares.begin(), squares.end());
    if (product * scale > best_gain) {
      best_gain = product * scale;
      best_scale = scale;
      best_zero = zero;
    }
  }
  return {stored_scale(best_scale), static_cast<int16_t>(best_zero)};
}

/// Rounds a matrix as its rows are read. It remembers each group's grid, and no weights.
class Quantizer {
 public:
  Quantizer(Matrix source, int bits)
      : source_(std::move(source)),
        bits_(bits),
        group_(std::gcd(bits == 4 ? 64 : 128, source_.columns)),
        groups_(source_.columns / group_) {}

  int groups() const { return groups_; }

  void read_values(size_t first, std::span<std::byte> out) {
    std::vector<float> weights(out.size());
    dequantize(source_, static_cast<int64_t>(first), weights);
    const auto top = static_cast<float>((1 << bits_) - 1);
    const size_t size = group_;
    for (size_t group = 0; group < out.size() / size; ++group) {
      const std::span<const float> in = std::span(weights).subspan(group * size, size);
      const Grid grid = grid_of(first * groups_ + group, in);
      const float inverse = 1 / grid.scale(), zero = grid.zero;
      std::byte* values = &out[group * size];
      for (size_t i = 0; i < size; ++i) {
        const float value = clamp(nearest(in[i] * inverse) + zero, 0, top);
        values[i] = static_cast<std::byte>(static_cast<int>(value));
      }
    }
  }

  std::vector<Grid> grids(size_t first, size_t count) {
    std::vector<Grid> grids;
    for (const auto& grid : chosen().subspan(first * groups_, count)) grids.push_back(grid.load());
    if (std::ranges::count(grids, 0, &Grid::scale_bits) == 0) return grids;
    std::vector<float> weights(count * group_);
    dequantize(source_, static_cast<int64_t>(first), weights);
    for (size_t i = 0; i < count; ++i) {
      grids[i] = grid_of(first * groups_ + i, std::span(weights).subspan(i * group_, group_));
    }
    return grids;
  }

 private:
  std::span<std::atomic<Grid>> chosen() {
    std::call_once(allocated_, [&] {
      chosen_ = std::vector<std::atomic<Grid>>(size_t{1} * source_.count * source_.rows * groups_);
    });
    return chosen_;
  }

  Grid grid_of(size_t index, std::span<const float> weights) {
    std::atomic<Grid>& known = chosen()[index];
    if (const Grid grid = known.load(); grid.scale_bits != 0) return grid;
    const auto [low, high] = range_of(weights);
    if (!(high - low < 1e5F)) {
      fail("tensor {} cannot be quantised: its values are not finite, or too large",
           source_.values.name);
    }
    const Grid grid = bits_ == 8           ? Grid{stored_scale(std::max(-low, high) / 127), 128}
                      : high - low < 1e-8F ? Grid{stored_scale(0), 8}
                                           : fit_four_bits(weights, low, high);
    known.store(grid, std::memory_order_relaxed);
    return grid;
  }

  Matrix source_;
  int bits_;
  int group_;
  int groups_;
  std::once_flag allocated_;
  std::vector<std::atomic<Grid>> chosen_;
};

Matrix quantize(Matrix matrix, int bits) {
  using enum Matrix::Encoding;
  if ((matrix.encoding != dense && matrix.encoding != transposed) || matrix.columns % 32 != 0) {
    return matrix;
  }
  const auto quantizer = std::make_shared<Quantizer>(matrix, bits);
  const auto view = [&](DType dtype, int width, RowReader reader) {
    return computed(matrix.values.name, dtype, {matrix.count, matrix.rows, width},
                    std::move(reader));
  };
  const auto values = [quantizer](size_t first, std::span<std::byte> out) {
    quantizer->read_values(first, out);
  };
  const auto scales = [quantizer](size_t first, std::span<std::byte> out) {
    const std::vector<Grid> grids = quantizer->grids(first, out.size() / 2);
    for (size_t i = 0; i < grids.size(); ++i) std::memcpy(&out[2 * i], &grids[i].scale_bits, 2);
  };
  const auto zeros = [quantizer](size_t first, std::span<std::byte> out) {
    std::ranges::transform(quantizer->grids(first, out.size()), out.begin(),
                           [](Grid grid) { return static_cast<std::byte>(grid.zero - 8); });
  };
  const int groups = quantizer->groups();
  return grouped_integers(bits, view(DType::u8, matrix.columns, values),
                          view(DType::f16, groups, scales),
                          bits == 4 ? std::optional(view(DType::u8, groups, zeros)) : std::nullopt);
}

class Quantized : public Checkpoint {
 public:
  Quantized(std::shared_ptr<Checkpoint> source, int bits)
      : source_(std::move(source)), bits_(bits) {}

  bool stores(const std::string& name) const override { return source_->stores(name); }
  Tensor get(const TensorRequest& request) const override { return source_->get(request); }

  Matrix matrix(const MatrixRequest& request) const override {
    if (request.role == Role::router) return source_->matrix(request);
    const bool table = request.role == Role::embedding || request.role == Role::head;
    return quantize(source_->matrix(request), table ? 8 : bits_);
  }

  ExpertMatrices experts(const ExpertsRequest& request) const override {
    auto [gate_up, down] = source_->experts(request);
    return {quantize(std::move(gate_up), bits_), quantize(std::move(down), bits_)};
  }

  std::pair<Matrix, Matrix> tables(const TablesRequest& request) const override {
    const auto [embedding, head] = source_->tables(request);
    const Matrix rounded = quantize(head, 8);
    return {embedding.values.data == head.values.data ? rounded : quantize(embedding, 8), rounded};
  }

 private:
  std::shared_ptr<Checkpoint> source_;
  int bits_;
};

}  // namespace

std::shared_ptr<Checkpoint> quantized(std::shared_ptr<Checkpoint> checkpoint,
                                      Quantization quantization) {
  if (quantization == Quantization::none) return checkpoint;
  return std::make_shared<Quantized>(std::move(checkpoint),
                                     quantization == Quantization::int4 ? 4 : 8);
}

}  // namespace treadle::families
