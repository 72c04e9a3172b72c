#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "backend/cpu/backend.h"
#include "backend/devices.h"
#include "base/error.h"
#include "base/integers.h"
#include "treadle/attention.h"
#ifdef TREADLE_CUDA
#include "backend/cuda/backend.h"
#endif

namespace treadle {
namespace {

constexpr int kMaxHeads = 1024;
constexpr int kMaxPositions = 1 << 30;

void expect(bool holds, std::string_view field, std::string_view expected, auto found) {
  if (!holds) {
    fail<InvalidArgument>("paged attention: {}: expected {}, found {}", field, expected, found);
  }
}

void check_array(std::string_view field, const void* array) {
  expect(array != nullptr, field, "an array", "null");
  expect(reinterpret_cast<uintptr_t>(array) % 16 == 0, field, "alignment to 16 bytes", array);
}

void check_shapes(const PagedAttention& a) {
  expect(a.head_size >= 64 && a.head_size <= 512 && std::has_single_bit(unsigned(a.head_size)),
         "head_size", "64, 128, 256 or 512", a.head_size);
  expect(a.heads > 0 && a.heads <= kMaxHeads, "heads", fmt::format("1 to {}", kMaxHeads), a.heads);
  expect(a.kv_heads > 0 && a.heads % a.kv_heads == 0, "kv_heads", "a divisor of heads", a.kv_heads);
  expect(a.page_size > 0 && a.page_size % 16 == 0, "page_size", "a positive multiple of 16",
         a.page_size);
  expect(a.page_count > 0, "page_count", "a positive number", a.page_count);
  expect(a.scale > 0 && std::isnormal(a.scale), "scale", "a positive, finite number", a.scale);
  expect(a.window >= 0, "window", "0 or more", a.window);
  expect(int64_t{a.tokens} * a.heads <= std::numeric_limits<int>::max(), "tokens * heads",
         "less than 2^31", int64_t{a.tokens} * a.heads);
}

void check_row(const PagedAttention& attention, size_t index) {
  const auto& [start, count, pages] = attention.rows[index];
  if (start < 0 || count < 1 || int64_t{start} + count > kMaxPositions) {
    fail<InvalidArgument>(
        "paged attention: row {}: expected at least one query, at positions below {}, found {} "
        "from position {}",
        index, kMaxPositions, count, start);
  }
  const size_t needed = ceil_div<int64_t>(start + count, attention.page_size);
  if (pages.size() < needed) {
    fail<InvalidArgument>("paged attention: row {}: expected {} pages for {} positions, found {}",
                          index, needed, start + count, pages.size());
  }
  for (const PageId page : pages.first(needed)) {
    if (index_of(page) < 0 || index_of(page) >= attention.page_count) {
      fail<InvalidArgument>("paged attention: row {}: expected pages 0 to {}, found {}", index,
                            attention.page_count - 1, index_of(page));
    }
  }
}

void validate(const PagedAttention& attention) {
  check_array("queries", attention.queries);
  check_array("keys", attention.keys);
  check_array("values", attention.values);
  check_array("output", attention.output);
  check_shapes(attention);
  expect(!attention.rows.empty(), "rows", "at least one", "none");
  int64_t tokens = 0;
  for (size_t index = 0; index < attention.rows.size(); ++index) {
    check_row(attention, index);
    tokens += attention.rows[index].count;
  }
  expect(tokens == attention.tokens, "tokens", fmt::format("the rows' {}", tokens),
         attention.tokens);
}

}  // namespace

void paged_attention(const PagedAttention& attention, Device device,
                     [[maybe_unused]] void* stream) {
  expect(device != Device::automatic, "device", "the one that holds the arrays", "automatic");
  expect(device != Device::mlx, "device", "cpu or cuda", "mlx");
  validate(attention);
  if (resolve_device(device) == Device::cpu) return cpu::paged_attention(attention);
#ifdef TREADLE_CUDA
  cuda::paged_attention(attention, stream);
#endif
}

}  // namespace treadle
