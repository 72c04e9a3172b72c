// Calls paged attention and the sampler on the CPU, with no model.

#include <treadle/attention.h>
#include <treadle/sampling.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <vector>

using namespace treadle;

int main() {
  // One query at position 1. The keys are equal, so it gets the mean of the values 4 and 0.
  constexpr int kHeadSize = 64;
  constexpr int kPageSize = 16;
  std::vector<Bf16> query(kHeadSize), output(kHeadSize);
  std::vector<Bf16> keys(kPageSize * kHeadSize), values(kPageSize * kHeadSize);
  std::fill_n(values.begin(), kHeadSize, Bf16::from(4));
  const std::array pages{PageId{0}};
  const std::array rows{AttentionRow{.start = 1, .count = 1, .pages = pages}};
  paged_attention({.queries = query.data(),
                   .keys = keys.data(),
                   .values = values.data(),
                   .output = output.data(),
                   .rows = rows,
                   .tokens = 1,
                   .heads = 1,
                   .kv_heads = 1,
                   .head_size = kHeadSize,
                   .page_count = 1,
                   .page_size = kPageSize,
                   .scale = 0.125F},
                  Device::cpu);
  std::cout << "attention: " << static_cast<float>(output[0]) << '\n';

  // Two rows of three logits: one greedy by its temperature, and one by its top-k.
  const std::array<float, 6> logits{0, 1, 2, 5, 4, 3};
  const std::array<float, 2> temperature{0, 1};
  const std::array<int32_t, 2> top_k{0, 1};
  std::array<TokenId, 2> ids{};
  const SamplingPlan plan(Device::cpu, /*max_batch=*/2, /*vocabulary=*/3);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.sample({.logits = logits, .temperature = temperature, .top_k = top_k, .ids = ids},
              workspace);
  std::cout << "tokens: " << ids[0] << ' ' << ids[1] << '\n';
}
