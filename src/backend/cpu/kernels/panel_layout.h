#pragma once

#include <array>
#include <cstddef>

#include "base/integers.h"

namespace treadle::cpu {

/// A panel holds the weights of this many outputs, input by input. Each output is a vector lane
/// that adds up its products in the order of the inputs, so no sum is ever split or reordered, and
/// its bits do not depend on how tokens are tiled or shared between threads.
inline constexpr int kPanelWidth = 16;

/// A quantised panel is a series of chunks of this many inputs, of which the last may be shorter.
/// A chunk has its factors, and then its values.
inline constexpr int kChunkDepth = 256;

/// Integer values come in groups of this many inputs. A group is a few lines, and a line has a
/// word of four bytes for each output. Quad q of a group is its inputs from 4 * q to 4 * q + 3.
inline constexpr int kGroupDepth = 32;
inline constexpr int kLineBytes = 4 * kPanelWidth;

/// How a panel's values are stored, the same for every SIMD target. `k` counts inputs.
enum class PanelFormat {
  f32,    ///< [k, output]
  f16,    ///< [k, output]
  bf16,   ///< [k / 2, output, 2]
  fp8,    ///< [k, output]. The scales are F32, and kFp8Factor times the checkpoint's.
  mxfp4,  ///< Line i has the E2M1 nibbles of inputs 8 * i to 8 * i + 7, in order.
  int4,   ///< Line i has quad 2 * i in its low nibbles, and the next in its high ones.
  int5,   ///< The same, and a line with the top bit of quad q at bit q of each byte.
  int6,   ///< The same, and two lines that each have the top two bits of four quads.
  int8,   ///< Line q has quad q, less 128.
};

/// E4M3 in the top of a half float's fields is this much too small, subnormals included.
inline constexpr float kFp8Factor = 256;

constexpr bool takes_integers(PanelFormat format) { return format >= PanelFormat::mxfp4; }

constexpr int value_bits(PanelFormat format) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 4, 5, 6, 8};
  return kBits[static_cast<int>(format)];
}

constexpr size_t value_bytes(PanelFormat format, size_t depth) {
  return depth * value_bits(format) * (kPanelWidth / 8);
}

/// The middle of an integer format's values.
constexpr int middle_value(PanelFormat format) { return 1 << (value_bits(format) - 1); }

/// Numbers that runs of inputs share, as [runs, output].
struct Factors {
  enum class Type { none, f32, f16, bf16, e8m0, int8 };

  Type type = Type::none;
  int shift = 0;  ///< A run has 2^shift inputs, and divides a chunk.

  constexpr int element_bytes() const {
    constexpr int kBytes[] = {0, 4, 2, 2, 1, 1};
    return kBytes[static_cast<int>(type)];
  }
  constexpr int runs(int depth) const { return ((depth - 1) >> shift) + 1; }
  constexpr explicit operator bool() const { return type != Type::none; }
  bool operator==(const Factors&) const = default;
};

/// A quantised weight is scale * multiplier * (value - zero) - offset * offset_multiplier.
struct PanelLayout {
  enum Part { scales, offsets, multipliers, offset_multipliers, values };

  PanelFormat format{};
  int zero = 0;
  std::array<Factors, values> factors{};

  /// Where each part begins in a chunk of `depth` inputs, and then where the chunk ends.
  using Starts = std::array<int, values + 2>;
  constexpr Starts starts(int depth) const {
    Starts at{};
    for (int part = 0; part < values; ++part) {
      at[part + 1] =
          at[part] + factors[part].runs(depth) * factors[part].element_bytes() * kPanelWidth;
    }
    at[values] = round_up(at[values], 32);
    at.back() = at[values] + static_cast<int>(value_bytes(format, depth));
    return at;
  }

  constexpr bool chunked() const { return format >= PanelFormat::fp8; }

  /// Bytes that the first `depth` inputs of a panel take.
  constexpr size_t bytes(int depth) const {
    if (!chunked()) return value_bytes(format, depth);
    return size_t(depth / kChunkDepth) * starts(kChunkDepth).back() +
           starts(depth % kChunkDepth).back();
  }

  bool operator==(const PanelLayout&) const = default;
};

}  // namespace treadle::cpu
