#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

namespace treadle {

using TokenId = int32_t;

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

/// A page of the KV cache: `page_size` positions of every full-attention layer.
enum class PageId : int32_t {};

/// What a running sequence holds besides pages: its rings, its cursor and its sampling state.
enum class SlotId : int32_t {};

enum class Device { automatic, cpu, cuda, mlx };

/// The upper half of a float.
struct Bf16 {
  uint16_t bits = 0;

  /// Rounds to nearest, ties to even.
  static constexpr Bf16 from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    if (value != value) return {0x7fc0};
    return {static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }
  constexpr explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// Everything Treadle throws on purpose. The message is written for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments or request were refused, and no state changed.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

}  // namespace treadle
