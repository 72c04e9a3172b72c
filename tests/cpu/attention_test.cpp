#include "backend/cpu/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/plain_bf16.h"
#include "cpu/targets.h"

namespace treadle::cpu {
namespace {

double fp8_value(std::byte stored) {
  const int bits = std::to_integer<int>(stored), exponent = bits >> 3 & 15, mantissa = bits & 7;
  const double size = std::ldexp(mantissa + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
  return bits & 128 ? -size : size;
}

TEST(KvStore, Fp8RoundsToTheNearestWithTiesToEvenAndSaturates) {
  const auto encoded = [](double value) {
    const auto narrow = static_cast<float>(value);
    std::byte stored{};
    encode_kv(&narrow, 1, KvType::fp8, &stored);
    return std::to_integer<int>(stored);
  };
  for (int code = 0; code < 126; ++code) {
    const double low = fp8_value(std::byte(code)), high = fp8_value(std::byte(code + 1));
    EXPECT_EQ(encoded(-high), 128 + code + 1);
    EXPECT_EQ(encoded(std::lerp(low, high, 0.49)), code);
    EXPECT_EQ(encoded(std::lerp(low, high, 0.5)), code + code % 2);
    EXPECT_EQ(encoded(std::lerp(low, high, 0.51)), code + 1);
  }
  EXPECT_EQ(encoded(1e9), 126);
}

struct Shape {
  int heads, kv_heads, head_size, window;
  KvType type;
};

/// One sequence in scattered pages, where whatever it does not use is NaN.
class Attentions : public TargetTest {
 protected:
  static constexpr int kLength = 301, kPageSize = 16, kPages = 24;

  void prepare(const Shape& shape) {
    shape_ = shape;
    pages_.clear();
    for (int i = 0; i * kPageSize < kLength; ++i) pages_.push_back(PageId{i * 7 % kPages});
    const size_t head_bytes = shape.head_size * element_bytes(shape.type);
    const size_t page_bytes = head_bytes * shape.kv_heads * kPageSize;
    memory_.assign(2 * kPages * page_bytes, std::byte{0xff});
    store_ = {.keys = memory_.data(),
              .values = memory_.data() + kPages * page_bytes,
              .page_size = kPageSize,
              .page_stride = page_bytes,
              .position_stride = head_bytes,
              .head_stride = head_bytes * kPageSize};
    for (int i = 0; i < kLength * shape.kv_heads; ++i) {
      const size_t offset = store_.offset({.pages = pages_}, i % kLength, i / kLength);
      for (std::byte* const array : {store_.keys, store_.values}) {
        encode_kv(normal(shape.head_size).data(), shape.head_size, shape.type, array + offset);
      }
    }
    queries_ = normal(kLength * width(), 2);
    sinks_ = shape.window > 0 ? normal(shape.heads, 3) : std::vector<float>();
  }

  size_t width() const { return shape_.heads * shape_.head_size; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(shape_.head_size)); }

  /// Each range of positions is a row. The outputs are at their positions, and NaN elsewhere.
  std::vector<float> run(const std::vector<std::pair<int, int>>& ranges, ThreadPool& pool) {
    std::vector<KvRow> rows;
    rows.reserve(ranges.size());
    for (const auto& [start, count] : ranges) {
      rows.push_back({.start = start, .count = count, .first_token = start, .pages = pages_});
    }
    std::vector<float> output(queries_.size(), kNan);
    attend({rows, queries_.data(), width(), output.data(), shape_.type, store_, store_,
            shape_.heads, shape_.kv_heads, shape_.head_size, scale(), shape_.window,
            sinks_.empty() ? nullptr : sinks_.data(), kernel_},
           workspace_, pool);
    return output;
  }

  /// Checks one head of every position, and that no chunk or batch changes a bit.
  void check() {
    const std::vector<float> whole = run({{0, kLength}}, one_);
    for (int position = 0; position < kLength; ++position) {
      const int head = position % shape_.heads;
      const float* found = &whole[position * width() + head * shape_.head_size];
      for (const auto& [value, size] : expected(position, head)) {
        // Rounding moves each weight by at most 2^-8 of itself.
        ASSERT_NEAR(*found++, value, 1e-5 + (kernel_ ? 0x1p-8 * size : 0))
            << shape_.heads << " heads, position " << position;
      }
    }
    for (const auto& [count, batch] :
         {std::pair<int, size_t>{1, 1}, {1, 7}, {2, 3}, {5, 1}, {43, 1}, {43, 2}}) {
      std::vector<std::pair<int, int>> ranges;
      for (int start = 0; start + count <= kLength; start += count) {
        ranges.emplace_back(start, count);
        if (ranges.size() < batch) continue;
        const size_t first = ranges[0].first * width(), size = batch * count * width();
        const std::vector<float> part = run(std::exchange(ranges, {}), five_);
        ASSERT_TRUE(
            same_bits(std::span(part).subspan(first, size), std::span(whole).subspan(first, size)))
            << shape_.heads << " heads, " << batch << " rows of " << count << " to " << start;
      }
    }
  }

  double stored(const std::byte* head, int i) const {
    if (shape_.type == KvType::fp8) return fp8_value(head[i]);
    return static_cast<float>(reinterpret_cast<const Bf16*>(head)[i]);
  }

  /// Each output, and what it would be if no value were negative.
  std::vector<std::pair<double, double>> expected(int position, int head) const {
    const float* const query = &queries_[position * width() + head * shape_.head_size];
    std::vector<std::pair<double, double>> sums(shape_.head_size);
    double total = sinks_.empty() ? 0 : std::exp(double{sinks_[head]});
    for (int k = 0; k <= position; ++k) {
      if (shape_.window > 0 && k <= position - shape_.window) continue;
      const size_t offset =
          store_.offset({.pages = pages_}, k, head / (shape_.heads / shape_.kv_heads));
      double score = 0;
      for (int i = 0; i < shape_.head_size; ++i)
        score += query[i] * stored(store_.keys + offset, i);
      const double weight = std::exp(score * scale());
      total += weight;
      for (int i = 0; i < shape_.head_size; ++i) {
        sums[i].first += weight * stored(store_.values + offset, i);
        sums[i].second += weight * std::abs(stored(store_.values + offset, i));
      }
    }
    for (auto& sum : sums) sum = {sum.first / total, sum.second / total};
    return sums;
  }

  Shape shape_{};
  std::vector<PageId> pages_;
  std::vector<std::byte> memory_;
  KvStore store_;
  std::vector<float> queries_, sinks_;
  const RoundedKernel* kernel_ = nullptr;
  AttentionWorkspace workspace_;
  ThreadPool one_{1}, five_{5};
};
TREADLE_ON_EVERY_TARGET(Attentions);

TEST_P(Attentions, MatchDoublePrecisionWithTheSameBitsInAnyChunk) {
  for (const Shape& shape : {Shape{9, 3, 64, 0, KvType::bf16},
                             {7, 1, 128, 129, KvType::bf16},
                             {2, 2, 96, 17, KvType::bf16},
                             {8, 1, 256, 0, KvType::bf16},
                             {2, 1, 512, 40, KvType::fp8},
                             {4, 2, 32, 0, KvType::fp8},
                             {8, 1, 64, 128, KvType::fp8}}) {
    prepare(shape);
    check();
  }
}

TEST_P(Attentions, Bf16InstructionsRoundTheQueriesAndWeights) {
  for (const RoundedKernel* kernel : all_bf16_kernels()) {
    kernel_ = kernel;
    for (const Shape& shape : {Shape{6, 2, 64, 0, KvType::bf16},
                               {2, 1, 96, 129, KvType::bf16},
                               {1, 1, 512, 40, KvType::fp8},
                               {2, 2, 32, 17, KvType::bf16}}) {
      prepare(shape);
      for (float& query : queries_) query = static_cast<float>(Bf16::from(query));
      check();
    }
  }
}

/// The keys that each of a plan's tasks reads, for rows that decode after these contexts.
std::vector<int> task_keys(const std::vector<int>& contexts, int kv_heads, int threads) {
  std::vector<KvRow> rows;
  rows.reserve(contexts.size());
  for (const int context : contexts) rows.push_back({.start = context - 1, .count = 1});
  AttentionPlan plan;
  plan.assign({.rows = rows, .heads = 4 * kv_heads, .kv_heads = kv_heads, .head_size = 64},
              threads);
  std::vector<int> keys;
  for (size_t task = 0; task + 1 < plan.cuts.size(); ++task) {
    keys.push_back(0);
    const AttentionPlan::Cut end = plan.cuts[task + 1];
    for (AttentionPlan::Cut at = plan.cuts[task]; at < end; at = {at.job + 1}) {
      const QueryGroup& group = plan.jobs[at.job].group;
      keys.back() += (at.job == end.job ? group.start_of(end.partition) : group.end_key) -
                     group.start_of(at.partition);
    }
  }
  return keys;
}

TEST(AttentionPlan, GivesEveryThreadAnEqualShareOfUnequalRows) {
  const std::vector<int> keys = task_keys({5, 9000, 130, 2865}, 2, 16);
  ASSERT_EQ(keys.size(), 16);
  EXPECT_EQ(std::reduce(keys.begin(), keys.end()), 24000);
  for (const int each : keys) EXPECT_NEAR(each, 1500, kPartitionKeys + 130);
}

TEST(AttentionPlan, MakesNoMoreTasksThanItCanUse) {
  EXPECT_EQ(task_keys({32000}, 1, 1), std::vector{32000});
  EXPECT_EQ(task_keys({100}, 3, 16), std::vector(3, 100));
  EXPECT_TRUE(task_keys({}, 3, 16).empty());
}

}  // namespace
}  // namespace treadle::cpu
