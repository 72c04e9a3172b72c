#include "backend/cpu/packer.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/chunks.h"
#include "base/error.h"
#include "base/integers.h"

namespace treadle::cpu {
namespace {

constexpr int kPieceLines = 64;  // Stored rows that one task reads and packs.
constexpr size_t kSlabBytes = size_t{256} << 20;

/// A rectangle of one matrix of a stack, whose bytes are consecutive in the checkpoint.
struct Piece {
  int pending = 0;
  int matrix = 0;
  int first_line = 0;
  int lines = 0;
};

Destination locate(const Section& section, int matrix, int output) {
  output -= section.first_output;
  return {section.panel(matrix, output / kPanelWidth), output % kPanelWidth};
}

/// Reads the lines of `line_bytes` that make a piece, from matrices of `lines` lines.
const std::byte* read_piece(const Tensor& tensor, const Piece& piece, size_t lines,
                            size_t line_bytes, std::vector<std::byte>& buffer) {
  buffer.resize(std::max(buffer.size(), piece.lines * line_bytes));
  tensor.data->read((piece.matrix * lines + piece.first_line) * line_bytes,
                    std::span(buffer).first(piece.lines * line_bytes));
  return buffer.data();
}

/// Rows, as units of `Bytes` that are each one step down a panel: an element, or a BF16 pair.
template <size_t Bytes>
void pack_rows(const std::byte* rows, size_t units, std::span<const Destination> destinations) {
  constexpr size_t kBlock = 16;  // Keeps the lines being written in L1.
  for (size_t first = 0; first < units; first += kBlock) {
    const std::byte* row = rows;
    for (const auto [panel, lane] : destinations) {
      for (size_t unit = first; unit < first + kBlock; ++unit) {
        std::memcpy(panel + (unit * kPanelWidth + lane) * Bytes, row + unit * Bytes, Bytes);
      }
      row += units * Bytes;
    }
  }
}

/// Columns from `first`, into panels in which `Run` elements of a row stay together.
template <size_t Bytes, size_t Run>
void pack_columns(const std::byte* columns, size_t first, size_t count,
                  std::span<const Destination> destinations) {
  for (size_t k = first; k < first + count; ++k) {
    for (const auto [panel, lane] : destinations) {
      std::memcpy(panel + ((k / Run * kPanelWidth + lane) * Run + k % Run) * Bytes, columns, Bytes);
      columns += Bytes;
    }
  }
}

struct Buffers {
  std::vector<std::byte> values;
  std::vector<Destination> destinations;
};

void pack(const Matrix& source, Placement placement, const Section& target, const Piece& piece,
          Buffers& buffers) {
  const bool transposed = source.encoding == Matrix::Encoding::transposed;
  const size_t rows = source.rows, columns = source.columns, bytes = size_of(source.values.dtype);
  std::vector<Destination>& destinations = buffers.destinations;
  destinations.clear();
  for (int row = 0; row < (transposed ? source.rows : piece.lines); ++row) {
    const int output = placement.output(transposed ? row : piece.first_line + row);
    destinations.push_back(locate(target, piece.matrix, output));
  }

  const PanelFormat format = target.layout.format;
  if (target.layout.chunked()) {
    pack_chunks(source, piece.matrix * rows + piece.first_line, destinations, buffers.values);
  } else if (transposed) {
    const auto scatter = format == PanelFormat::f32   ? pack_columns<4, 1>
                         : format == PanelFormat::f16 ? pack_columns<2, 1>
                                                      : pack_columns<2, 2>;
    scatter(read_piece(source.values, piece, columns, rows * bytes, buffers.values),
            piece.first_line, piece.lines, destinations);
  } else {
    const std::byte* values =
        read_piece(source.values, piece, rows, columns * bytes, buffers.values);
    if (format == PanelFormat::f16) return pack_rows<2>(values, columns, destinations);
    pack_rows<4>(values, columns * bytes / 4, destinations);
  }
}

template <class Stored, int Run>
void widen_row(Destination row, int depth, float* out) {
  const auto* panel = reinterpret_cast<const Stored*>(row.panel);
  for (int k = 0; k < depth; ++k) {
    out[k] = static_cast<float>(panel[(k / Run * kPanelWidth + row.lane) * Run + k % Run]);
  }
}

}  // namespace

std::byte* Packer::allocate(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > unused_.size()) {
    const size_t size = std::max(bytes, kSlabBytes);
    unused_ = {slabs_.emplace_back(make_lazy_array<std::byte>(size, Usage::dense)).get(), size};
  }
  std::byte* const memory = unused_.data();
  unused_ = unused_.subspan(bytes);
  return memory;
}

PackedMatrix Packer::add(std::initializer_list<Linear> parts, Rows order) {
  const Matrix& first = parts.begin()->weight;
  PackedMatrix packed{.count = first.count, .depth = first.columns};
  std::vector<size_t> section_of;
  int rows = 0;
  for (const auto& [matrix, bias] : parts) {
    const PanelLayout layout = layout_of(matrix);
    if (rows == 0 || layout != packed.sections.back().layout ||
        matrix.input_order != packed.sections.back().input_order) {
      if (rows != packed.width()) {
        fail("tensor {}: expected the same type as the tensor before it", matrix.values.name);
      }
      packed.sections.push_back({.layout = layout,
                                 .first_output = rows,
                                 .panel_bytes = layout.bytes(packed.depth),
                                 .input_order = matrix.input_order});
    }
    rows += matrix.rows;
    Section& section = packed.sections.back();
    section.panels = round_up(ceil_div(rows - section.first_output, kPanelWidth), 2);
    section_of.push_back(packed.sections.size() - 1);
  }
  for (Section& section : packed.sections) {
    section.data = allocate(packed.count * section.matrix_bytes());
  }

  std::vector<float> biases;
  rows = 0;
  for (size_t part = 0; const auto& [matrix, bias] : parts) {
    const Placement placement{rows, order == Rows::in_order ? 0 : rows + matrix.rows / 2};
    rows += matrix.rows;
    pending_.push_back({matrix, placement, packed.sections[section_of[part++]]});
    if (!bias) continue;
    biases.resize(static_cast<size_t>(packed.count) * packed.width());
    const std::vector<float> values = bias->to_floats();
    for (size_t i = 0; i < values.size(); ++i) {
      biases[i / matrix.rows * packed.width() + placement.output(i % matrix.rows)] = values[i];
    }
  }
  packed.bias = std::move(biases);
  return packed;
}

void Packer::read(ThreadPool& pool) {
  std::vector<Piece> pieces;
  for (int index = 0; index < std::ssize(pending_); ++index) {
    const Matrix& source = pending_[index].source;
    const int lines =
        source.encoding == Matrix::Encoding::transposed ? source.columns : source.rows;
    for (int matrix = 0; matrix < source.count; ++matrix) {
      for (int first = 0; first < lines; first += kPieceLines) {
        pieces.push_back({index, matrix, first, std::min(kPieceLines, lines - first)});
      }
    }
  }
  // Each task takes a long run, so that threads seldom wait on the same huge page's first fault.
  const int tasks = static_cast<int>(std::min<size_t>(pieces.size(), 16 * pool.size()));
  pool.run(tasks, [&](int task, int) {
    Buffers buffers;
    const size_t end = part_start(pieces.size(), tasks, task + 1);
    for (size_t i = part_start(pieces.size(), tasks, task); i < end; ++i) {
      const auto& [source, placement, target] = pending_[pieces[i].pending];
      pack(source, placement, target, pieces[i], buffers);
    }
  });
  pending_.clear();
}

void unpack_row(const PackedMatrix& matrix, int output, float* out) {
  const Section& section = matrix.sections.front();
  const Destination row = locate(section, 0, output);
  std::vector<float> stored(section.input_order.size());
  float* const columns = stored.empty() ? out : stored.data();
  if (section.layout.chunked()) {
    unpack_chunks(section.layout, row, matrix.depth, columns);
  } else {
    const PanelFormat format = section.layout.format;
    const auto widen = format == PanelFormat::f32   ? widen_row<float, 1>
                       : format == PanelFormat::f16 ? widen_row<_Float16, 1>
                                                    : widen_row<Bf16, 2>;
    widen(row, matrix.depth, columns);
  }
  for (size_t column = 0; column < stored.size(); ++column) {
    out[section.input_order[column]] = stored[column];
  }
}

}  // namespace treadle::cpu
