// Times the public paged attention call on a GPU, with its planning and upload. cudnn.py times the
// peer on the same prefill shapes.

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "backend/cuda/runtime/device.h"
#include "base/integers.h"
#include "treadle/attention.h"

namespace treadle::bench {
namespace {

using cuda::check;

constexpr int kPageSize = 64;
constexpr int kKvHeads = 8;
constexpr int kQueryWidth = 4096;

/// Repeats a long run of draws from N(0, 1).
cuda::DeviceArray<Bf16> random_array(size_t count, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<Bf16> run(1'000'003);
  for (Bf16& value : run) value = Bf16::from(normal(random));
  auto array = cuda::make_unset_device_array<Bf16>(count);
  for (size_t done = 0, size = 0; done < count; done += size) {
    size = std::min(std::max(done, run.size()), count - done);
    check(cudaMemcpy(&array[done], done == 0 ? run.data() : array.get(), size * sizeof(Bf16),
                     cudaMemcpyDefault));
  }
  return array;
}

/// The median seconds of a call, with each row's pages scattered over the cache.
double time_attention(std::vector<AttentionRow> rows, int head_size) {
  constexpr int kCalls = 5;
  const auto pages_of = [](const AttentionRow& row) {
    return ceil_div(row.start + row.count, kPageSize);
  };
  int tokens = 0;
  std::vector<PageId> pages;
  for (const AttentionRow& row : rows) {
    tokens += row.count;
    for (int i = 0; i < pages_of(row); ++i) pages.push_back(PageId(pages.size()));
  }
  std::mt19937 random(1);
  std::ranges::shuffle(pages, random);
  for (size_t first = 0; AttentionRow& row : rows) {
    row.pages = std::span(pages).subspan(first, pages_of(row));
    first += row.pages.size();
  }
  const size_t cached = pages.size() * kPageSize * kKvHeads * head_size;
  const auto keys = random_array(cached, random);
  const auto values = random_array(cached, random);
  const auto queries = random_array(size_t{kQueryWidth} * tokens, random);
  const auto output = cuda::make_device_array<Bf16>(size_t{kQueryWidth} * tokens);
  const PagedAttention attention{.queries = queries.get(),
                                 .keys = keys.get(),
                                 .values = values.get(),
                                 .output = output.get(),
                                 .rows = rows,
                                 .tokens = tokens,
                                 .heads = kQueryWidth / head_size,
                                 .kv_heads = kKvHeads,
                                 .head_size = head_size,
                                 .page_count = static_cast<int>(pages.size()),
                                 .page_size = kPageSize,
                                 .scale = 1 / std::sqrt(static_cast<float>(head_size))};

  const cuda::Event begin = cuda::make_event(cudaEventDefault);
  const cuda::Event end = cuda::make_event(cudaEventDefault);
  std::vector<float> milliseconds(5);
  for (float& elapsed : milliseconds) {
    for (int call = -2; call < kCalls; ++call) {
      if (call == 0) check(cudaEventRecord(begin.get()));
      paged_attention(attention, Device::cuda);
    }
    check(cudaEventRecord(end.get()));
    check(cudaEventSynchronize(end.get()));
    check(cudaEventElapsedTime(&elapsed, begin.get(), end.get()));
  }
  std::ranges::sort(milliseconds);
  return milliseconds[milliseconds.size() / 2] * 1e-3 / kCalls;
}

void time_prefill(int head_size, int sequences, int length) {
  const double seconds =
      time_attention(std::vector<AttentionRow>(sequences, {0, length}), head_size);
  const double operations = 2.0 * sequences * length * length * kQueryWidth;
  fmt::print("prefill, head size {}, {} x {} tokens: {:.0f} us, {:.0f} TFLOP/s\n", head_size,
             sequences, length, seconds * 1e6, operations / seconds * 1e-12);
}

/// Lengths are spread evenly in their logarithm.
void time_decode(int head_size, int sequences, int shortest, int longest) {
  std::vector<AttentionRow> rows;
  double bytes = 0;
  for (int i = 0; i < sequences; ++i) {
    const int length = shortest * std::pow(1.0 * longest / shortest, i / (sequences - 1.0));
    rows.push_back({length - 1, 1});
    bytes += 2.0 * length * kKvHeads * head_size * sizeof(Bf16);
  }
  const double seconds = time_attention(std::move(rows), head_size);
  fmt::print("decode, head size {}, {} sequences of {} to {} tokens: {:.0f} us, {:.0f} GB/s\n",
             head_size, sequences, shortest, longest, seconds * 1e6, bytes / seconds * 1e-9);
}

}  // namespace
}  // namespace treadle::bench

int main() {
  using namespace treadle::bench;
  for (const int head_size : {64, 128, 256}) {
    time_prefill(head_size, 8, 1024);
    time_prefill(head_size, 1, 8192);
    time_decode(head_size, 32, 16, 131072);
    time_decode(head_size, 256, 16, 32768);
  }
}
