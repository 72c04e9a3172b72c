#include "backend/cuda/lower/weights.h"

#include <algorithm>
#include <array>

#include "backend/cuda/lower/packing.h"
#include "base/integers.h"
#include "base/machine.h"
#include "base/thread_pool.h"

namespace treadle::cuda {
namespace {

using Source = PackParams::Source;

constexpr size_t kStagingBytes = 4 << 20;
/// Enough to fill the bus from the page cache.
constexpr int kMostThreads = 12;

void check_scales(const Tensor& tensor, std::span<const std::byte> scales) {
  uint8_t largest = 0;
  for (const std::byte scale : scales) largest = std::max(largest, static_cast<uint8_t>(scale));
  if (largest > kMxfp4LargestScale) {
    fail("tensor {}: expected MXFP4 scales of at most 2^{}, found 2^{}", tensor.name,
         kMxfp4LargestScale - 127, largest - 127);
  }
}

/// The kernels would read a NaN as the largest weight.
void check_fp8(const Tensor& tensor, std::span<const std::byte> values) {
  uint8_t largest = 0;
  for (const std::byte value : values)
    largest = std::max<uint8_t>(largest, static_cast<uint8_t>(value) & 0x7f);
  if (largest == 0x7f) fail("tensor {}: expected finite FP8 weights, found NaN", tensor.name);
}

}  // namespace

/// One thread's way to the device: it reads into one buffer while the other is copied and packed.
class Weights::Uploader {
 public:
  Uploader(std::byte* host, std::byte* device) : host_(host), device_(device) {}
  Uploader(Uploader&&) = default;
  Uploader& operator=(Uploader&&) = delete;
  ~Uploader() {
    if (stream_) cudaStreamSynchronize(stream_.get());
  }

  void upload(const Piece& piece) {
    turn_ ^= 1;
    const std::span<std::byte> host(host_ + turn_ * kStagingBytes, piece.bytes);
    check(cudaEventSynchronize(copied_[turn_].get()));
    piece.tensor.data->read(piece.offset, host);
    if (piece.params.source == Source::mxfp4_scales) check_scales(piece.tensor, host);
    if (piece.params.source == Source::codes && piece.params.target.codes == Codes::fp8) {
      check_fp8(piece.tensor, host);
    }
    check(
        cudaMemcpyAsync(device_, host.data(), host.size(), cudaMemcpyHostToDevice, stream_.get()));
    check(cudaEventRecord(copied_[turn_].get(), stream_.get()));
    PackParams params = piece.params;
    params.data = device_;
    run_pack(stream_.get(), params);
  }

 private:
  std::byte* host_;
  std::byte* device_;
  Stream stream_ = make_stream();
  std::array<Event, 2> copied_ = {make_event(), make_event()};
  int turn_ = 0;
};

std::byte* Weights::allocate(size_t bytes) {
  alignas(16) static std::byte nowhere;
  bytes_ += bytes;
  if (counts_only_) return &nowhere;
  return memory_.emplace_back(make_device_array<std::byte>(bytes)).get();
}

template <class T>
const T* Weights::upload(std::span<const T> values) {
  std::byte* memory = allocate(values.size_bytes());
  if (!counts_only_) {
    check(cudaMemcpy(memory, values.data(), values.size_bytes(), cudaMemcpyHostToDevice));
  }
  return reinterpret_cast<const T*>(memory);
}

const float* Weights::add_floats(std::span<const float> values) { return upload(values); }

const float* Weights::add_vector(const Tensor& tensor, RowMap map) {
  const std::vector<float> values = tensor.to_floats();
  std::vector<float> placed(round_up(values.size(), kSlabColumns));
  for (int row = 0; row < std::ssize(values); ++row) placed[map(row)] = values[row];
  return add_floats(placed);
}

PackedLinear Weights::add(const std::vector<LinearPart>& parts, int row_multiple) {
  int rows = 0;
  for (const LinearPart& part : parts) rows += part.linear.weight.rows;
  return add_stack(parts, parts.front().linear.weight.count, round_up(rows, row_multiple));
}

PackedLinear Weights::add_stack(const std::vector<LinearPart>& parts, int count, int rows) {
  std::vector<Matrix> matrices;
  matrices.reserve(parts.size());
  for (const LinearPart& part : parts) matrices.push_back(part.linear.weight);
  const Matrix& first = matrices.front();
  PackedMatrix packed = choose_packing(matrices);
  packed.tiles = rows / kTileRows;
  packed.slabs = ceil_div(first.columns, kSlabColumns);
  packed.data = allocate(count * packed.bytes_each());
  if (packed.format == WeightFormat::affine && !first.input_order.empty()) {
    std::vector<int> order = first.input_order;
    order.resize(packed.columns());
    packed.input_order = upload<int>(order);
    reordered_columns_ = std::max(reordered_columns_, packed.columns());
  }

  std::vector<float> bias;
  for (const auto& [linear, map] : parts) {
    const Matrix& matrix = linear.weight;
    add_matrix(matrix, map, packed);
    if (!linear.bias) continue;
    const std::vector<float> values = linear.bias->to_floats();
    bias.resize(size_t(count) * packed.rows());
    for (int index = 0; index < matrix.count; ++index) {
      for (int row = 0; row < matrix.rows; ++row) {
        bias[index * packed.rows() + map(row)] = values[index * matrix.rows + row];
      }
    }
  }
  return {packed, bias.empty() ? nullptr : add_floats(bias)};
}

PackedMatrix Weights::add_table(const Matrix& table) {
  return add(Linear{table.input_order.empty() ? table : as_floats(table)}).weights;
}

void Weights::add_matrix(const Matrix& matrix, RowMap map, const PackedMatrix& target) {
  const auto add_as = [&](Source source, const Tensor& tensor, int zero = 0) {
    add_pieces(matrix, tensor, {.source = source, .zero = zero, .map = map, .target = target});
  };
  if (target.format == WeightFormat::mxfp4) {
    add_as(Source::mxfp4_values, matrix.values);
    add_as(Source::mxfp4_scales, *matrix.scales);
  } else if (target.format == WeightFormat::affine) {
    add_as(Source::codes, matrix.values, code_zero(matrix));
    add_as(Source::terms, affine_terms(matrix, target));
  } else if (matrix.encoding == Matrix::Encoding::transposed) {
    add_as(Source::transposed, matrix.values);
  } else {
    add_as(Source::dense, as_floats(matrix).values);
  }
}

void Weights::add_pieces(const Matrix& matrix, const Tensor& tensor, PackParams params) {
  // A line is what is contiguous in the file: a row, or a column of a transposed matrix.
  const bool transposed = params.source == Source::transposed;
  const int lines = transposed ? matrix.columns : matrix.rows;
  const size_t line_bytes = tensor.byte_count() / matrix.count / lines;
  const int piece_lines = kStagingBytes / line_bytes / 2 * 2;
  if (piece_lines == 0) {
    fail("tensor {}: expected rows of at most {} bytes, found {}", tensor.name, kStagingBytes / 2,
         line_bytes);
  }
  params.dtype = tensor.dtype;
  params.rows = matrix.rows;
  params.columns = matrix.columns;
  for (int index = 0; index < matrix.count; ++index, params.map.first += params.target.rows()) {
    for (int line = 0; line < lines; line += piece_lines) {
      const int count = std::min(piece_lines, lines - line);
      (transposed ? params.first_column : params.first_row) = line;
      (transposed ? params.columns : params.rows) = count;
      pieces_.push_back(
          {tensor, (size_t(index) * lines + line) * line_bytes, count * line_bytes, params});
    }
  }
}

void Weights::load() {
  // Pinning memory is slow, so a small model gets few buffers.
  const int wanted = ceil_div(bytes_, 8 * kStagingBytes);
  ThreadPool pool(std::min({usable_processors(), kMostThreads, wanted}));
  const auto host = make_pinned_array<std::byte>(pool.size() * 2 * kStagingBytes);
  const auto device = make_device_array<std::byte>(pool.size() * kStagingBytes);
  std::vector<Uploader> uploaders;
  uploaders.reserve(pool.size());
  for (int thread = 0; thread < pool.size(); ++thread) {
    uploaders.emplace_back(&host[thread * 2 * kStagingBytes], &device[thread * kStagingBytes]);
  }
  pool.run(pieces_.size(),
           [&](int piece, int thread) { uploaders[thread].upload(pieces_[piece]); });
  check(cudaDeviceSynchronize());
  pieces_ = {};
}

}  // namespace treadle::cuda
