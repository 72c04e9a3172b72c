#include "backend/cpu/kernels/delta_net.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/targets.h"

namespace treadle::cpu {
namespace {

constexpr int kLength = 70;
constexpr float kEpsilon = 1e-3F;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

class DeltaNetTest : public TargetTest {
 protected:
  /// One sequence, and two slots of state that start as NaN.
  void make(DeltaShape shape) {
    shape_ = shape;
    inner_ = shape.value_heads * shape.value_size;
    stride_ = shape.channels() + inner_;
    inputs_ = normal(kLength * stride_);
    controls_ = normal(kLength * 2 * shape.value_heads, 2);
    convolution_ = normal(shape.taps * shape.channels(), 0.6F);
    bias_ = normal(shape.value_heads);
    weight_ = normal(shape.value_size);
    rates_ = {0.01F, 0.3F, 200, 2, 0.05F, 9};
    states_.assign(2 * shape.state_floats(), kNan);
  }

  /// Runs positions from `start` on. The inputs of the last `wrong` are not the sequence's.
  std::vector<float> run(int start, int count, int drafts = 0, int wrong = 0) {
    const size_t controls_stride = 2 * shape_.value_heads;
    const auto slice = [&](const std::vector<float>& all, size_t width) {
      std::vector<float> part = normal(count * width);
      std::copy_n(&all[start * width], (count - wrong) * width, part.begin());
      return part;
    };
    const std::vector<float> inputs = slice(inputs_, stride_);
    const std::vector<float> controls = slice(controls_, controls_stride);
    std::vector<float> output(count * inner_, kNan);
    const KvRow row{.start = start, .count = count, .slot = SlotId{1}, .drafts = drafts};
    run_delta_net({shape_,
                   {&row, 1},
                   inputs.data(),
                   stride_,
                   controls.data(),
                   controls_stride,
                   output.data(),
                   states_.data(),
                   shape_.state_floats(),
                   convolution_.data(),
                   rates_.data(),
                   bias_.data(),
                   weight_.data(),
                   kEpsilon},
                  pool_);
    output.resize((count - wrong) * inner_);
    return output;
  }

  /// `size` channels from `first` on, after the convolution. A `length` normalises them.
  std::vector<double> convolved(int position, int first, int size, double length = 0) const {
    std::vector<double> x(size);
    for (int i = 0; i < size; ++i) {
      for (int tap = 0; tap < shape_.taps; ++tap) {
        const int from = position + tap + 1 - shape_.taps;
        if (from < 0) continue;
        x[i] += double{inputs_[from * stride_ + first + i]} *
                convolution_[tap * shape_.channels() + first + i];
      }
      x[i] *= sigmoid(x[i]);
    }
    const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
    for (double& each : x) each *= length == 0 ? 1 : length / norm;
    return x;
  }

  void expect_head_matches(int head, const std::vector<float>& found) const {
    const int keys = shape_.key_size, values = shape_.value_size, all = shape_.key_heads * keys;
    const int first = head / (shape_.value_heads / shape_.key_heads) * keys;
    std::vector columns(values, std::vector<double>(keys));
    for (int position = 0; position < kLength; ++position) {
      const auto q = convolved(position, first, keys, 1 / std::sqrt(keys));
      const auto k = convolved(position, all + first, keys, 1);
      const auto v = convolved(position, 2 * all + head * values, values);
      const float* const controls = &controls_[position * 2 * shape_.value_heads + head];
      const double decay = std::pow(1 + std::exp(double{controls[0]} + bias_[head]), -rates_[head]);

      std::vector<double> y(values);
      for (int j = 0; j < values; ++j) {
        std::vector<double>& column = columns[j];
        for (double& each : column) each *= decay;
        const double missing = v[j] - std::inner_product(k.begin(), k.end(), column.begin(), 0.0);
        const double delta = sigmoid(controls[shape_.value_heads]) * missing;
        for (int i = 0; i < keys; ++i) column[i] += k[i] * delta;
        y[j] = std::inner_product(q.begin(), q.end(), column.begin(), 0.0);
      }
      const double squares = std::inner_product(y.begin(), y.end(), y.begin(), 0.0);
      for (int j = 0; j < values; ++j) {
        const double gate = inputs_[position * stride_ + shape_.channels() + head * values + j];
        const double factor = weight_[j] * gate * sigmoid(gate);
        ASSERT_NEAR(found[position * inner_ + head * values + j],
                    factor * y[j] / std::sqrt(squares / values + kEpsilon), 1e-5 * std::abs(factor))
            << "position " << position << ", head " << head << ", dimension " << j;
      }
    }
  }

  ThreadPool pool_{2};
  DeltaShape shape_;
  size_t inner_ = 0, stride_ = 0;
  std::vector<float> inputs_, controls_, convolution_, rates_, bias_, weight_, states_;
};

TEST_P(DeltaNetTest, MatchesDoublePrecision) {
  for (const DeltaShape& shape : {DeltaShape{2, 6, 128, 128, 4}, DeltaShape{1, 1, 64, 128, 8},
                                  DeltaShape{2, 2, 128, 64, 2}}) {
    make(shape);
    const std::vector<float> found = run(0, kLength);
    for (int head = 0; head < shape.value_heads; ++head) expect_head_matches(head, found);
  }
}

TEST_P(DeltaNetTest, ChunksAndRejectedDraftsChangeNoBit) {
  make({1, 2, 128, 128, 4});
  const std::vector<float> whole = run(0, kLength);
  struct Piece {
    int count, drafts, wrong;
  };
  std::vector<float> pieces;
  for (const auto [count, drafts, wrong] : std::initializer_list<Piece>{{2, 1, 1},
                                                                        {1, 0, 0},
                                                                        {8, 7, 0},
                                                                        {8, 7, 7},
                                                                        {5, 4, 2},
                                                                        {17, 0, 0},
                                                                        {25, 3, 1},
                                                                        {15, 0, 0}}) {
    const auto output = run(static_cast<int>(pieces.size() / inner_), count, drafts, wrong);
    pieces.insert(pieces.end(), output.begin(), output.end());
  }
  EXPECT_TRUE(same_bits(pieces, whole));
  const auto is_nan = [](float value) { return std::isnan(value); };
  EXPECT_TRUE(std::ranges::all_of(std::span(states_).first(shape_.state_floats()), is_nan));
}

TEST_P(DeltaNetTest, RefusesToResumeWhereItsStateIsNot) {
  make({1, 2, 64, 64, 4});
  run(0, 20);
  EXPECT_THROW(run(19, 1), Error);
  EXPECT_THROW(run(40, 1), Error);
}

TREADLE_ON_EVERY_TARGET(DeltaNetTest);

}  // namespace
}  // namespace treadle::cpu
