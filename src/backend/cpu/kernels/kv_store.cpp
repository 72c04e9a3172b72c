#include "backend/cpu/kernels/kv_store.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace treadle::cpu {
namespace {

std::byte to_fp8(float value) {
  if (std::isnan(value)) return std::byte{0x7f};
  const uint32_t sign = std::signbit(value) ? 0x80 : 0;
  const float size = std::min(std::abs(value), 448.0f);
  // Below 2^-6 the values are the multiples of 2^-9. Above, three bits of the mantissa stay.
  if (size < 0x1p-6f) return static_cast<std::byte>(sign | std::lrint(size * 0x1p9f));
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return static_cast<std::byte>(sign | (rounded - ((127 - 7) << 3)));
}

}  // namespace

void encode_kv(const float* x, int count, KvType type, std::byte* out) {
  if (type == KvType::bf16) {
    // Compilers vectorise a loop whose length they know.
    for (const float* const end = x + count; x < end; x += 32, out += 32 * sizeof(Bf16)) {
      uint16_t narrow[32];
      for (int i = 0; i < 32; ++i) narrow[i] = Bf16::from(x[i]).bits;
      std::memcpy(out, narrow, sizeof narrow);
    }
  } else {
    std::transform(x, x + count, out, to_fp8);
  }
}

}  // namespace treadle::cpu
