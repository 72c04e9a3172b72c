#include "format/tensor_views.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

class Concatenation : public TensorData {
 public:
  explicit Concatenation(std::span<const Tensor> parts) : part_bytes_(parts[0].byte_count()) {
    for (const Tensor& part : parts) parts_.push_back(part.data);
  }

  void read(size_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const size_t count = std::min(out.size(), part_bytes_ - offset % part_bytes_);
      parts_[offset / part_bytes_]->read(offset % part_bytes_, out.first(count));
      offset += count;
      out = out.subspan(count);
    }
  }

 private:
  size_t part_bytes_;
  std::vector<std::shared_ptr<const TensorData>> parts_;
};

class Interleaving : public TensorData {
 public:
  explicit Interleaving(const Tensor& stack)
      : source_(stack.data),
        row_bytes_(stack.shape[2] * size_of(stack.dtype)),
        matrix_bytes_(stack.shape[1] * row_bytes_) {}

  /// Takes a run of rows from each half at a time, since a read of a file is a system call.
  void read(size_t offset, std::span<std::byte> out) const override {
    constexpr size_t kRunBytes = size_t{256} << 10;
    std::vector<std::byte> halves;
    while (!out.empty()) {
      const size_t begin = offset % matrix_bytes_;
      const size_t end = std::min(begin + std::min(out.size(), kRunBytes), matrix_bytes_);
      const size_t first_pair = begin / row_bytes_ / 2;
      const size_t half_bytes = ((end - 1) / row_bytes_ / 2 + 1 - first_pair) * row_bytes_;
      const size_t start = offset - begin + first_pair * row_bytes_;
      halves.resize(2 * half_bytes);
      source_->read(start, std::span(halves).first(half_bytes));
      source_->read(start + matrix_bytes_ / 2, std::span(halves).last(half_bytes));

      for (size_t at = begin; at < end;) {
        const size_t row = at / row_bytes_, within = at % row_bytes_;
        const size_t count = std::min(row_bytes_ - within, end - at);
        const size_t from = row % 2 * half_bytes + (row / 2 - first_pair) * row_bytes_ + within;
        std::memcpy(&out[at - begin], &halves[from], count);
        at += count;
      }
      offset += end - begin;
      out = out.subspan(end - begin);
    }
  }

 private:
  std::shared_ptr<const TensorData> source_;
  size_t row_bytes_;
  size_t matrix_bytes_;
};

class Computation : public TensorData {
 public:
  Computation(size_t row_bytes, RowReader reader)
      : row_bytes_(row_bytes), reader_(std::move(reader)) {}

  void read(size_t offset, std::span<std::byte> out) const override {
    // What a reader stages for a run stays in the processor's cache.
    const size_t run_rows = std::clamp<size_t>((size_t{512} << 10) / row_bytes_, 1, 128);
    while (!out.empty()) {
      const size_t row = offset / row_bytes_, within = offset % row_bytes_;
      size_t count = std::min(out.size() / row_bytes_, run_rows) * row_bytes_;
      if (within == 0 && count > 0) {
        reader_(row, out.first(count));
      } else {
        std::vector<std::byte> whole(row_bytes_);
        reader_(row, whole);
        count = std::min(out.size(), row_bytes_ - within);
        std::memcpy(out.data(), &whole[within], count);
      }
      offset += count;
      out = out.subspan(count);
    }
  }

 private:
  size_t row_bytes_;
  RowReader reader_;
};

/// Calls `function` with a value of the unsigned type that is as large as an element.
template <class Function>
void with_element(DType dtype, Function function) {
  if (size_of(dtype) == 1) return function(uint8_t{});
  if (size_of(dtype) == 2) return function(uint16_t{});
  function(uint32_t{});
}

template <class Element>
void put(std::span<std::byte> out, size_t index, Element element) {
  std::memcpy(&out[index * sizeof element], &element, sizeof element);
}

}  // namespace

Tensor concatenate(std::span<const Tensor> parts, std::vector<int64_t> shape) {
  const Tensor& first = parts.front();
  for (const Tensor& part : parts) {
    if (part.dtype != first.dtype) {
      fail("tensor {}: expected the same type as {}", part.name, first.name);
    }
  }
  return {first.name, first.dtype, std::move(shape), std::make_shared<Concatenation>(parts)};
}

Tensor interleave_halves(Tensor stack) {
  stack.data = std::make_shared<Interleaving>(stack);
  return stack;
}

Tensor select_rows(const Tensor& tensor, int64_t row_count, std::vector<int> rows) {
  const size_t row_bytes = tensor.byte_count() / row_count;
  std::vector<int64_t> shape{std::ssize(rows),
                             static_cast<int64_t>(tensor.element_count()) / row_count};
  auto reader = [source = tensor.data, row_bytes, rows = std::move(rows)](
                    size_t first, std::span<std::byte> out) {
    const std::span wanted = std::span(rows).subspan(first, out.size() / row_bytes);
    const auto [low, high] = std::ranges::minmax(wanted);
    // One read serves rows that lie close together, whatever their order.
    const size_t span = high - low + 1;
    std::vector<std::byte> near(span <= 2 * wanted.size() + 128 ? span * row_bytes : 0);
    if (!near.empty()) source->read(low * row_bytes, near);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const std::span row = out.subspan(i * row_bytes, row_bytes);
      if (near.empty()) {
        source->read(wanted[i] * row_bytes, row);
      } else {
        std::memcpy(row.data(), &near[(wanted[i] - low) * row_bytes], row_bytes);
      }
    }
  };
  return computed(tensor.name, tensor.dtype, std::move(shape), std::move(reader));
}

Tensor select_columns(const Tensor& tensor, std::vector<int> columns) {
  std::vector<int64_t> shape = tensor.shape;
  shape.back() = std::ssize(columns);
  auto reader = [tensor, columns = std::move(columns)](size_t first, std::span<std::byte> out) {
    with_element(tensor.dtype, [&]<class Element>(Element) {
      const size_t width = tensor.shape.back();
      std::vector<Element> rows(out.size() / sizeof(Element) / columns.size() * width);
      tensor.data->read(first * width * sizeof(Element), std::as_writable_bytes(std::span(rows)));
      size_t index = 0;
      for (size_t start = 0; start < rows.size(); start += width) {
        for (const int column : columns) put(out, index++, rows[start + column]);
      }
    });
  };
  return computed(tensor.name, tensor.dtype, std::move(shape), std::move(reader));
}

Tensor repeat_rows(const Tensor& stack, int times, int rows) {
  if (times == 1) return stack;
  auto reader = [stack, times, rows](size_t first, std::span<std::byte> out) {
    const size_t row_bytes = stack.shape[2] * size_of(stack.dtype);
    for (size_t row = first, at = 0; at < out.size(); ++row, at += row_bytes) {
      if (at > 0 && row % rows % times != 0) {
        std::memcpy(&out[at], &out[at - row_bytes], row_bytes);
      } else {
        const size_t source = row / rows * stack.shape[1] + row % rows / times;
        stack.data->read(source * row_bytes, out.subspan(at, row_bytes));
      }
    }
  };
  return computed(stack.name, stack.dtype, {stack.shape[0], rows, stack.shape[2]},
                  std::move(reader));
}

Tensor transposed(const Tensor& matrix) {
  auto reader = [matrix](size_t first, std::span<std::byte> out) {
    with_element(matrix.dtype, [&]<class Element>(Element) {
      // Pieces of so many stored rows at a time fill whole cache lines of the result.
      constexpr size_t kBand = 32;
      const size_t width = matrix.shape[0], height = matrix.shape[1];
      const size_t count = out.size() / sizeof(Element) / width;
      std::vector<Element> band(kBand * count);
      for (size_t start = 0; start < width; start += kBand) {
        const size_t size = std::min(kBand, width - start);
        for (size_t i = 0; i < size; ++i) {
          matrix.data->read(((start + i) * height + first) * sizeof(Element),
                            std::as_writable_bytes(std::span(band).subspan(i * count, count)));
        }
        for (size_t row = 0; row < count; ++row) {
          for (size_t i = 0; i < size; ++i)
            put(out, row * width + start + i, band[i * count + row]);
        }
      }
    });
  };
  return computed(matrix.name, matrix.dtype, {matrix.shape[1], matrix.shape[0]}, std::move(reader));
}

Tensor map_floats(const Tensor& tensor, std::function<float(float)> function, DType dtype) {
  auto reader = [tensor, dtype, function = std::move(function)](size_t first,
                                                                std::span<std::byte> out) {
    std::vector<float> floats(out.size() / size_of(dtype));
    tensor.read_floats(first * tensor.shape.back(), floats);
    for (size_t i = 0; i < floats.size(); ++i) {
      if (dtype == DType::f16) {
        put(out, i, static_cast<_Float16>(function(floats[i])));
      } else {
        put(out, i, function(floats[i]));
      }
    }
  };
  return computed(tensor.name, dtype, tensor.shape, std::move(reader));
}

Tensor computed(std::string name, DType dtype, std::vector<int64_t> shape, RowReader reader) {
  auto data = std::make_shared<Computation>(shape.back() * size_of(dtype), std::move(reader));
  return {std::move(name), dtype, std::move(shape), std::move(data)};
}

}  // namespace treadle
