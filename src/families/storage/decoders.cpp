#include "families/storage/decoders.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "format/packed_words.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

using Method = Scheme::Method;
using Encoding = Matrix::Encoding;
using Shape = std::vector<int64_t>;
using enum TensorRequest::Content;

Matrix dense(const TensorSource& tensors, const MatrixRequest& request, const std::string& name,
             int count, Shape shape) {
  return {count, request.rows, request.columns, Encoding::dense,
          tensors.get({name, std::move(shape), request.role, request.columns})};
}

/// One module's tensors.
class Module {
 public:
  Module(const Scheme& scheme, const TensorSource& tensors, const MatrixRequest& request)
      : scheme_(scheme),
        tensors_(tensors),
        name_(request.name),
        rows_(request.rows),
        columns_(request.columns) {}

  bool has(const char* part) const { return tensors_.stores(name_ + part); }

  /// `scale` is one number, or has one for each row or block.
  Matrix scaled_bytes(const char* values, const char* scale, Shape stack) const {
    const int count = stack.empty() ? 1 : static_cast<int>(stack[0]);
    stack.insert(stack.end(), {rows_, columns_});
    const bool floats = tensors_.describe(name_ + values).dtype != "I8";
    const Tensor bytes = tensors_.get({name_ + values, stack, {}, 1, floats ? fp8 : int8});
    Grid grid = scale_grid(scale, count);
    if (floats) {
      return {count, rows_, columns_, Encoding::fp8, bytes, std::move(grid.scales), grid.block};
    }
    if (count > 1) fail("tensor {}: stacked experts in int8 are not supported", bytes.name);
    std::optional<Tensor> zeros;
    if (has(".weight_zero_point")) {
      const Shape shape{rows_, grid.scales.shape.back()};
      zeros = unsigned_bytes(tensors_.get({name_ + ".weight_zero_point", shape, {}, 1, int8}));
    }
    return integers(8, unsigned_bytes(bytes), grid, zeros, ".weight_g_idx");
  }

  Matrix pack_quantized() const {
    const int bits = bits_from(".weight_packed", 1, columns_);
    const Grid grid = scale_grid(".weight_scale", 1);
    std::optional<Tensor> zeros;
    if (has(".weight_zero_point")) {
      zeros = unpacked(".weight_zero_point", grid.scales.shape.back(), {bits, Packing::rows});
    }
    return integers(bits, unpacked(".weight_packed", columns_, {bits, Packing::columns}), grid,
                    zeros, ".weight_g_idx");
  }

  Matrix awq_or_gptq() const {
    const bool awq = scheme_.method == Method::awq;
    const int bits = awq ? 4 : bits_from(".qweight", 0, columns_);
    const int64_t groups = dimension(".scales", 0);
    const int block = block_of(groups, ".scales");
    const Grid grid{transposed(tensors_.get({name_ + ".scales", {groups, rows_}})), block};
    const Packing zero_packing{bits, awq ? Packing::awq_rows : Packing::rows, /*transposed=*/true,
                               scheme_.zero_point_excess};
    const Packing packing = awq ? zero_packing : Packing{bits, Packing::columns, true};
    std::optional<Tensor> zeros;
    if (!scheme_.symmetric) zeros = unpacked(".qzeros", groups, zero_packing);
    return integers(bits, unpacked(".qweight", columns_, packing), grid, zeros, ".g_idx");
  }

 private:
  /// Scales with a row for each row of the matrix.
  struct Grid {
    Tensor scales;
    int block = 0;
  };

  static Tensor unsigned_bytes(const Tensor& tensor) {
    return map_bytes(tensor, [](uint8_t byte) { return byte ^ 0x80; });
  }

  int64_t dimension(const char* part, size_t index) const {
    const Shape shape = tensors_.describe(name_ + part).shape;
    if (shape.size() != 2) fail("tensor {}{}: expected a matrix, found {}", name_, part, shape);
    return shape[index];
  }

  int bits_from(const char* part, size_t index, int values) const {
    const int64_t bits = dimension(part, index) * 32;
    if (bits != int64_t{4} * values && bits != int64_t{8} * values) {
      fail("tensor {}{}: expected {} values of 4 or 8 bits to a row, found {} bits", name_, part,
           values, bits);
    }
    return static_cast<int>(bits / values);
  }

  int block_of(int64_t blocks, const char* part) const {
    if (blocks == 1) return columns_;
    const int declared = scheme_.block_columns;
    if (declared > 0 && ceil_div(columns_, declared) == blocks) return declared;
    if (blocks < 1 || columns_ % blocks != 0 || columns_ / blocks % 32 != 0) {
      fail("tensor {}{}: {} scales cannot share {} columns in multiples of 32", name_, part, blocks,
           columns_);
    }
    return static_cast<int>(columns_ / blocks);
  }

  Grid scale_grid(const char* part, int count) const {
    const Shape shape = tensors_.describe(name_ + part).shape;
    const int64_t blocks = shape.size() < 2 ? 1 : shape.back();
    const int block = block_of(blocks, part);
    for (const int step : {1, scheme_.block_rows, rows_}) {
      const int64_t height = ceil_div(rows_, step);
      const bool fits = count == 1 && shape.size() < 3 ? (shape.empty() ? 1 : shape[0]) == height
                                                       : shape == Shape{count, height, blocks};
      if (!fits) continue;
      Tensor scales = tensors_.get({name_ + part, shape});
      scales.shape = {count, height, blocks};
      return {repeat_rows(scales, step, rows_), block};
    }
    fail(
        "tensor {}{}: expected a scale for the tensor, each row or each block of {} x {}, found {}",
        name_, part, rows_, columns_, shape);
  }

  Tensor unpacked(const char* part, int64_t width, Packing packing) const {
    const Shape shape = packing.word_shape(rows_, width);
    return unpack_words(tensors_.get({name_ + part, shape, {}, 1, int32}), rows_, width, packing);
  }

  /// The columns sorted by group, or nothing if they are so already.
  std::vector<int> group_order(const char* part, int block) const {
    if (!has(part)) return {};
    std::vector<int32_t> groups(columns_);
    const Tensor stored = tensors_.get({name_ + part, {columns_}, {}, 1, int32});
    if (!tensors_.has_data()) return {};
    stored.data->read(0, std::as_writable_bytes(std::span(groups)));
    std::vector<int> order(columns_);
    std::iota(order.begin(), order.end(), 0);
    const bool sorted = std::ranges::is_sorted(groups);
    if (!sorted) std::ranges::stable_sort(order, {}, [&](int column) { return groups[column]; });
    for (int place = 0; place < columns_; ++place) {
      if (groups[order[place]] != place / block) {
        fail("tensor {}: expected {} columns in each group", stored.name, block);
      }
    }
    return sorted ? std::vector<int>() : order;
  }

  Matrix integers(int bits, const Tensor& values, Grid grid, std::optional<Tensor> zeros,
                  const char* group_indices) const {
    std::vector<int> order = group_order(group_indices, grid.block);
    if (columns_ % grid.block != 0) {  // Smaller groups, some alike, leave no short one at the end.
      const int group = std::gcd(grid.block, columns_);
      std::vector<int> blocks;
      for (int column = 0; column < columns_; column += group) {
        blocks.push_back(column / grid.block);
      }
      grid = {select_columns(grid.scales, blocks), group};
      if (zeros) zeros = select_columns(*zeros, blocks);
    }
    const int middle = 1 << (bits - 1);
    if (zeros) zeros = map_bytes(*zeros, [middle](uint8_t zero) { return zero - middle; });
    Matrix matrix = grouped_integers(bits, order.empty() ? values : select_columns(values, order),
                                     std::move(grid.scales), std::move(zeros));
    matrix.input_order = std::move(order);
    return matrix;
  }

  const Scheme& scheme_;
  const TensorSource& tensors_;
  std::string name_;
  int rows_;
  int columns_;
};

/// Shows a stack's "NAME_scale" and the like as one tall module's "NAME.weight_scale".
class Flattened : public TensorSource {
 public:
  Flattened(const TensorSource& tensors, int count) : tensors_(tensors), count_(count) {}

  bool stores(const std::string& name) const override { return tensors_.stores(stored(name)); }

  TensorHeader describe(const std::string& name) const override {
    TensorHeader header = tensors_.describe(stored(name));
    const Shape& shape = header.shape;
    if (shape.size() != 3 || shape[0] != count_) {
      fail("tensor {}: expected a stack of {}, found {}", stored(name), count_, shape);
    }
    header.shape = {count_ * shape[1], shape[2]};
    return header;
  }

  Tensor get(const TensorRequest& request) const override {
    if (request.shape.size() != 2 || request.shape[0] % count_ != 0) {
      fail("tensor {} is not supported for stacked experts", stored(request.name));
    }
    const Shape shape{count_, request.shape[0] / count_, request.shape[1]};
    Tensor tensor = tensors_.get({stored(request.name), shape, {}, 1, request.content});
    tensor.shape.erase(tensor.shape.begin());
    tensor.shape[0] *= count_;
    return tensor;
  }

 private:
  static std::string stored(std::string name) {
    constexpr std::string_view kWeight = ".weight";
    return name.erase(name.rfind(kWeight), kWeight.size());
  }

  const TensorSource& tensors_;
  int64_t count_;
};

}  // namespace

bool stores_matrix(const TensorSource& tensors, const std::string& module) {
  return tensors.stores(module + ".weight") || tensors.stores(module + ".qweight") ||
         tensors.stores(module + ".weight_packed");
}

Matrix stored_matrix(const Scheme& scheme, const TensorSource& tensors,
                     const MatrixRequest& request) {
  const Module module(scheme, tensors, request);
  if (scheme.method == Method::awq || scheme.method == Method::gptq) {
    if (module.has(".qweight")) return module.awq_or_gptq();
  } else if (scheme.method != Method::none) {
    if (module.has(".weight_packed")) return module.pack_quantized();
    for (const char* scale : {".weight_scale_inv", ".weight_scale"}) {
      if (module.has(scale)) return module.scaled_bytes(".weight", scale, {});
    }
  }
  return dense(tensors, request, request.name + ".weight", 1, {request.rows, request.columns});
}

Matrix stored_stack(const Scheme& scheme, const TensorSource& tensors, const MatrixRequest& request,
                    int count) {
  const Module module(scheme, tensors, request);
  if (module.has("_packed") && request.rows <= std::numeric_limits<int>::max() / count) {
    const Flattened tall(tensors, count);
    const MatrixRequest all{request.name, count * request.rows, request.columns};
    return stack(std::array{Module(scheme, tall, all).pack_quantized()}, count);
  }
  if (module.has("_scale_inv")) return module.scaled_bytes("", "_scale_inv", {count});
  return dense(tensors, request, request.name, count, {count, request.rows, request.columns});
}

Matrix random_matrix(const Scheme& scheme, const TensorSource& random, const MatrixRequest& request,
                     int count) {
  const auto& [name, rows, columns, role] = request;
  const int declared = scheme.block_columns == 0 ? columns : scheme.block_columns;
  const bool floats = scheme.method == Method::fp8;
  const int block = floats ? std::min(declared, columns) : std::gcd(declared, columns);
  const Shape per_block{count, rows, ceil_div(columns, block)};
  const Tensor bytes = random.get({name + ".weight", {count, rows, columns}, role, columns, int8});
  // Scales take the size that the source gives a weight of this role, over that of a value.
  const auto scales = [&](DType dtype, float value_rms) {
    return map_floats(
        random.get({name + ".scales", per_block, role, columns}),
        [value_rms](float weight) { return std::abs(weight) / value_rms; }, dtype);
  };
  if (floats) {  // Either sign, from 8 to 120.
    const Tensor values = map_bytes(bytes, [](uint8_t byte) { return (byte & 0x9f) + 0x50; });
    return {count, rows, columns, Encoding::fp8, values, scales(DType::f32, 55), block};
  }
  const auto mask = static_cast<uint8_t>((1 << scheme.bits) - 1);
  std::optional<Tensor> zeros;
  if (!scheme.symmetric) {
    zeros = map_bytes(random.get({name + ".zeros", per_block, role, columns, int8}),
                      [](uint8_t byte) { return (byte & 3) - 2; });
  }
  return grouped_integers(scheme.bits, map_bytes(bytes, [mask](uint8_t b) { return b & mask; }),
                          scales(DType::f16, 0.3F * static_cast<float>(mask)), std::move(zeros));
}

}  // namespace treadle::families
