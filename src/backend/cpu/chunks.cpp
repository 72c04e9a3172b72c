#include "backend/cpu/chunks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "treadle/types.h"

namespace treadle::cpu {
namespace {

using Encoding = Matrix::Encoding;
using Type = Factors::Type;

constexpr int kQuads = kGroupDepth / 4;
constexpr uint32_t kEachByte = 0x01010101;

template <class T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

/// A matrix's tensor for one part of a chunk, with an element for every `span` inputs.
struct Source {
  const std::optional<Tensor>& tensor;
  int span;
};

std::array<Source, PanelLayout::values> sources_of(const Matrix& matrix) {
  const IntegerCoding& coding = matrix.coding;
  return {{{matrix.scales, matrix.encoding == Encoding::mxfp4 ? kGroupDepth : matrix.block},
           {coding.offsets, matrix.block},
           {coding.multipliers, coding.group},
           {coding.offset_multipliers, coding.group}}};
}

PanelFormat format_of(const Matrix& matrix) {
  if (matrix.encoding == Encoding::mxfp4) return PanelFormat::mxfp4;
  if (matrix.encoding == Encoding::fp8) return PanelFormat::fp8;
  if (matrix.encoding != Encoding::integers) {
    if (matrix.values.dtype == DType::f32) return PanelFormat::f32;
    return matrix.values.dtype == DType::f16 ? PanelFormat::f16 : PanelFormat::bf16;
  }
  const IntegerCoding& coding = matrix.coding;
  // Only int6 can change its factors within a group.
  const bool halves =
      (coding.multipliers || coding.offset_multipliers) && coding.group % kGroupDepth != 0;
  if (coding.bits == 8 && halves) {
    fail("tensor {}: the CPU back end needs 8-bit groups of a multiple of {}, found {}",
         matrix.values.name, kGroupDepth, coding.group);
  }
  if (coding.bits == 8) return PanelFormat::int8;
  if (coding.bits == 6 || halves) return PanelFormat::int6;
  return coding.bits == 5 ? PanelFormat::int5 : PanelFormat::int4;
}

/// Calls `visit(first, depth, offset, starts)` for each chunk of a panel.
void for_each_chunk(const PanelLayout& layout, int depth, const auto& visit) {
  for (int first = 0, offset = 0; first < depth; first += kChunkDepth) {
    const int count = std::min(kChunkDepth, depth - first);
    const PanelLayout::Starts starts = layout.starts(count);
    visit(first, count, offset, starts);
    offset += starts.back();
  }
}

/// Copies an element of `Bytes` from each row to its lane of the array at `offset`.
template <size_t Bytes>
void scatter(const std::byte* from, size_t row_bytes, std::span<const Destination> rows,
             size_t offset) {
  for (const auto [panel, lane] : rows) {
    std::memcpy(panel + offset + lane * Bytes, from, Bytes);
    from += row_bytes;
  }
}

/// One output's word of each line of a group.
template <PanelFormat Format>
std::array<uint32_t, value_bits(Format)> encode_group(const std::byte* values) {
  std::array<uint32_t, value_bits(Format)> words{};
  if constexpr (Format == PanelFormat::mxfp4) return load<decltype(words)>(values);
#pragma GCC unroll 8
  for (int q = 0; q < kQuads; ++q) {
    const auto quad = load<uint32_t>(values + 4 * q);
    if constexpr (Format == PanelFormat::int8) {
      words[q] = quad ^ 128 * kEachByte;
    } else {
      words[q / 2] |= (quad & 15 * kEachByte) << q % 2 * 4;
      if constexpr (Format == PanelFormat::int5) words[4] |= (quad >> 4 & kEachByte) << q;
      if constexpr (Format == PanelFormat::int6) {
        words[4 + q / 4] |= (quad >> 4 & 3 * kEachByte) << q % 4 * 2;
      }
    }
  }
  return words;
}

template <PanelFormat Format>
void pack_values(const std::byte* values, int depth, Destination row, size_t offset) {
  std::byte* out = row.panel + offset;
  if constexpr (Format == PanelFormat::fp8) {
    for (int k = 0; k < depth; ++k) out[k * kPanelWidth + row.lane] = values[k];
  } else {
    for (int k = 0; k < depth; k += kGroupDepth) {
      const auto words = encode_group<Format>(values + (Format == PanelFormat::mxfp4 ? k / 2 : k));
#pragma GCC unroll 8
      for (const uint32_t word : words) {
        std::memcpy(out + 4 * row.lane, &word, 4);
        out += kLineBytes;
      }
    }
  }
}

float read_factor(Factors factors, const std::byte* array, int k, int lane) {
  const std::byte* const at =
      array + ((k >> factors.shift) * kPanelWidth + lane) * factors.element_bytes();
  if (factors.type == Type::f32) return load<float>(at);
  if (factors.type == Type::f16) return static_cast<float>(load<_Float16>(at));
  if (factors.type == Type::bf16) return static_cast<float>(load<Bf16>(at));
  if (factors.type == Type::e8m0) return std::ldexp(1.0f, load<uint8_t>(at) - 127);
  return factors ? load<int8_t>(at) : 1;
}

/// A value of a chunk, less its zero.
float read_value(const PanelLayout& layout, const std::byte* values, int k, int lane) {
  const PanelFormat format = layout.format;
  if (format == PanelFormat::fp8) {
    const auto bits = static_cast<uint16_t>(load<int8_t>(values + k * kPanelWidth + lane) * 128);
    return static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits & ~0x4000)));
  }
  const std::byte* const words = values + value_bytes(format, k - k % kGroupDepth) + 4 * lane;
  const int q = k % kGroupDepth / 4;
  const auto byte = [&](int line, int i) { return load<uint8_t>(words + line * kLineBytes + i); };
  if (format == PanelFormat::mxfp4) {
    constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const int code = byte(q / 2, k % 8 / 2) >> k % 2 * 4;
    return code & 8 ? -kSizes[code & 7] : kSizes[code & 7];
  }
  if (format == PanelFormat::int8) return (byte(q, k % 4) ^ 128) - layout.zero;
  int value = byte(q / 2, k % 4) >> q % 2 * 4 & 15;
  if (format == PanelFormat::int5) value |= (byte(4, k % 4) >> q & 1) << 4;
  if (format == PanelFormat::int6) value |= (byte(4 + q / 4, k % 4) >> q % 4 * 2 & 3) << 4;
  return value - layout.zero;
}

}  // namespace

PanelLayout layout_of(const Matrix& matrix) {
  PanelLayout layout{format_of(matrix)};
  if (!layout.chunked()) return layout;
  layout.zero =
      layout.format == PanelFormat::mxfp4 ? middle_value(layout.format) : matrix.coding.zero;
  const auto sources = sources_of(matrix);
  for (int part = 0; part < PanelLayout::values; ++part) {
    const auto& [tensor, span] = sources[part];
    if (!tensor) continue;
    const DType dtype = layout.format == PanelFormat::fp8 ? DType::f32 : tensor->dtype;
    const Type bytes = part == PanelLayout::scales ? Type::e8m0 : Type::int8;
    // The longest runs in which the factor is the same.
    layout.factors[part] = {
        dtype == DType::f32   ? Type::f32
        : dtype == DType::f16 ? Type::f16
        : dtype == DType::u8  ? bytes
                              : Type::bf16,
        std::countr_zero(static_cast<unsigned>(kChunkDepth | (span < matrix.columns ? span : 0)))};
  }
  return layout;
}

void pack_chunks(const Matrix& source, size_t first_row, std::span<const Destination> rows,
                 std::vector<std::byte>& buffer) {
  using enum PanelFormat;
  const PanelLayout layout = layout_of(source);
  const auto read = [&](const Tensor& tensor, size_t row_bytes) {
    buffer.resize(std::max(buffer.size(), rows.size() * row_bytes));
    tensor.data->read(first_row * row_bytes, std::span(buffer).first(rows.size() * row_bytes));
  };

  const int per_byte = layout.format == mxfp4 ? 2 : 1;
  const size_t value_row_bytes = source.columns / per_byte;
  const auto pack = layout.format == fp8     ? pack_values<fp8>
                    : layout.format == mxfp4 ? pack_values<mxfp4>
                    : layout.format == int4  ? pack_values<int4>
                    : layout.format == int5  ? pack_values<int5>
                    : layout.format == int6  ? pack_values<int6>
                                             : pack_values<int8>;
  read(source.values, value_row_bytes);
  for_each_chunk(layout, source.columns, [&](int first, int depth, int offset, const auto& starts) {
    const std::byte* values = &buffer[first / per_byte];
    for (const Destination row : rows) {
      pack(values, depth, row, offset + starts[PanelLayout::values]);
      values += value_row_bytes;
    }
  });

  const auto sources = sources_of(source);
  for (int part = 0; part < PanelLayout::values; ++part) {
    const Factors factors = layout.factors[part];
    if (!factors) continue;
    const int span = sources[part].span, size = factors.element_bytes();
    const size_t per_row = ceil_div(source.columns, span);
    if (layout.format == fp8) {
      std::vector<float> scales(rows.size() * per_row);
      source.scales->read_floats(first_row * per_row, scales);
      for (float& scale : scales) scale *= kFp8Factor;
      std::ranges::copy(std::as_bytes(std::span(scales)), buffer.begin());
    } else {
      read(*sources[part].tensor, per_row * size);
    }
    const auto copy = size == 4 ? scatter<4> : size == 2 ? scatter<2> : scatter<1>;
    for_each_chunk(layout, source.columns,
                   [&](int first, int depth, int offset, const auto& starts) {
                     for (int run = 0; run < factors.runs(depth); ++run) {
                       copy(&buffer[(first + (run << factors.shift)) / span * size], per_row * size,
                            rows, offset + starts[part] + run * kPanelWidth * size);
                     }
                   });
  }
}

void unpack_chunks(const PanelLayout& layout, Destination row, int depth, float* out) {
  constexpr int kShortestRun = kGroupDepth / 2;
  for_each_chunk(layout, depth, [&](int, int count, int offset, const auto& starts) {
    const std::byte* const chunk = row.panel + offset;
    for (int first = 0; first < count; first += kShortestRun) {
      const auto factor = [&](PanelLayout::Part part) -> double {
        return read_factor(layout.factors[part], chunk + starts[part], first, row.lane);
      };
      const double step = factor(PanelLayout::scales) * factor(PanelLayout::multipliers);
      const double less =
          layout.factors[PanelLayout::offsets]
              ? factor(PanelLayout::offsets) * factor(PanelLayout::offset_multipliers)
              : 0;
      for (int k = first; k < first + kShortestRun; ++k) {
        const float value = read_value(layout, chunk + starts[PanelLayout::values], k, row.lane);
        *out++ = static_cast<float>(step * value - less);
      }
    }
  });
}

}  // namespace treadle::cpu
