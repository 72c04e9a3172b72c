// One task takes one value head of one row, and shares nothing with the others. In a slot the head
// keeps its matrix as it stood before the row's drafts, the position of that, and "lines": what
// the head took of the few tokens before that position, for the convolution, and of the drafts.

#include "backend/cpu/kernels/delta_net.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/cpu/kernels/vector_ops.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/delta_net.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);

/// A matrix is stored in strips of this many columns. Columns do not mix, so one strip stays in L1
/// while a run of tokens passes through it.
constexpr int kStrip = 4 * kLanes;
constexpr int kRun = 16;
static_assert(kRun >= kMaxDrafts);

constexpr int kMaxChannels = 3 * DeltaShape::kMaxSize;
constexpr Gate kSilu{.alpha = 1, .clamp = std::numeric_limits<float>::infinity()};

/// A token, ready for the recurrence.
struct Token {
  HWY_ALIGN float channels[kMaxChannels];  ///< The query, the key and the value.
  float decay;
  float strength;
  float overlap;  ///< query . key
};

float dot(const float* a, const float* b, int count) {
  auto sum = hn::Zero(kFloats);
  for (int i = 0; i < count; i += kLanes) {
    sum = hn::MulAdd(hn::Load(kFloats, a + i), hn::Load(kFloats, b + i), sum);
  }
  return hn::ReduceSum(kFloats, sum);
}

void set_length(float* x, int count, float length) {
  scale(x, length / std::sqrt(dot(x, x, count) + 1e-6F), count);
}

/// Passes a token through a strip whose first column is `column`. Since the new matrix is
/// decay * S + k delta^T, one pass over the old one gives both delta and the output.
void update_strip(float* HWY_RESTRICT strip, const Token& token, int key_size, int column,
                  float* HWY_RESTRICT out) {
  const float* const query = token.channels;
  const float* const key = query + key_size;
  const float* const value = key + key_size + column;
  using Vector = hn::Vec<decltype(kFloats)>;
  constexpr int kVectors = kStrip / kLanes;

  Vector recalled[kVectors], read[kVectors], delta[kVectors];
  for (int j = 0; j < kVectors; ++j) recalled[j] = read[j] = hn::Zero(kFloats);
  for (int i = 0; i < key_size; ++i) {
    const Vector k = hn::Set(kFloats, key[i]), q = hn::Set(kFloats, query[i]);
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      const Vector old = hn::LoadU(kFloats, strip + i * kStrip + j * kLanes);
      recalled[j] = hn::MulAdd(old, k, recalled[j]);
      read[j] = hn::MulAdd(old, q, read[j]);
    }
  }
  const Vector decay = hn::Set(kFloats, token.decay);
  HWY_UNROLL(4)
  for (int j = 0; j < kVectors; ++j) {
    const Vector missing = hn::NegMulAdd(decay, recalled[j], hn::Load(kFloats, value + j * kLanes));
    delta[j] = hn::Mul(missing, hn::Set(kFloats, token.strength));
    hn::StoreU(hn::MulAdd(delta[j], hn::Set(kFloats, token.overlap), hn::Mul(decay, read[j])),
               kFloats, out + j * kLanes);
  }
  for (int i = 0; i < key_size; ++i) {
    const Vector k = hn::Set(kFloats, key[i]);
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      float* const at = strip + i * kStrip + j * kLanes;
      hn::StoreU(hn::MulAdd(k, delta[j], hn::Mul(decay, hn::LoadU(kFloats, at))), kFloats, at);
    }
  }
}

class Head {
 public:
  Head(const DeltaNet& net, int head) : net_(net), shape_(net.shape), head_(head) {
    const int size = shape_.key_size, keys = shape_.key_heads * size;
    const int query = head / (shape_.value_heads / shape_.key_heads) * size;
    parts_ = {{{query, size},
               {keys + query, size},
               {2 * keys + head * shape_.value_size, shape_.value_size}}};
  }

  void run(const KvRow& row) {
    const int matrix_floats = shape_.key_size * shape_.value_size;
    float* const matrix = net_.states + index_of(row.slot) * net_.slot_stride +
                          head_ * (shape_.state_floats() / shape_.value_heads);
    float* const stored_lines = matrix + matrix_floats;
    float& stored_position = stored_lines[(history_ + kMaxDrafts) * line_];

    if (row.start == 0) {
      std::fill_n(matrix, matrix_floats, 0);
      std::fill_n(lines_, history_ * line_, 0);
    } else {
      const int position = std::bit_cast<int>(stored_position), kept = row.start - position;
      if (kept < 0 || kept > kMaxDrafts) {
        fail("a row starts at position {}, but its recurrent state is at {}", row.start, position);
      }
      std::copy_n(stored_lines, (history_ + kept) * line_, lines_);
      advance(matrix, kept);
    }

    const int first_draft = row.first_token + row.count - row.drafts;
    for (int first = row.first_token; first < first_draft; first += kRun) {
      const int count = std::min(kRun, first_draft - first);
      take(first, count);
      advance(matrix, count);
      emit(first, count);
    }

    take(first_draft, row.drafts);
    std::copy_n(lines_, (history_ + row.drafts) * line_, stored_lines);
    stored_position = std::bit_cast<float>(row.start + row.count - row.drafts);
    if (row.drafts == 0) return;
    HWY_ALIGN float trial[DeltaShape::kMaxSize * DeltaShape::kMaxSize];
    std::copy_n(matrix, matrix_floats, trial);
    advance(trial, row.drafts);
    emit(first_draft, row.drafts);
  }

 private:
  /// Puts the lines of the step's tokens from `first` on after those of the history.
  void take(size_t first, int count) {
    for (int i = 0; i < count; ++i) {
      float* line = lines_ + (history_ + i) * line_;
      const float* const inputs = net_.inputs + (first + i) * net_.input_stride;
      for (const auto [channel, size] : parts_) line = std::copy_n(inputs + channel, size, line);
      const float* const controls = net_.controls + (first + i) * net_.control_stride;
      line[0] = controls[head_];
      line[1] = controls[shape_.value_heads + head_];
    }
  }

  /// `lines` are those of the taps, of which the token's own is the last.
  void prepare(const float* lines, Token& token) const {
    const size_t all_channels = shape_.channels();
    int at = 0;
    for (const auto [channel, size] : parts_) {
      for (int i = 0; i < size; i += kLanes, at += kLanes) {
        auto sum = hn::Zero(kFloats);
        for (int tap = 0; tap < shape_.taps; ++tap) {
          const auto weight =
              hn::LoadU(kFloats, net_.convolution + tap * all_channels + channel + i);
          sum = hn::MulAdd(weight, hn::LoadU(kFloats, lines + tap * line_ + at), sum);
        }
        hn::Store(sum, kFloats, token.channels + at);
      }
    }
    multiply_by_sigmoid(token.channels, token.channels, at);
    const int size = shape_.key_size;
    set_length(token.channels, size, 1 / std::sqrt(static_cast<float>(size)));
    set_length(token.channels + size, size, 1);
    token.overlap = dot(token.channels, token.channels + size, size);

    const float* const controls = lines + history_ * line_ + at;
    const float time = controls[0] + net_.decay_bias[head_];
    const float softplus = std::max(time, 0.0F) + std::log1p(std::exp(-std::abs(time)));
    // Past the limit nothing is left to remember, and the products would be slow subnormals.
    const float forgetting = net_.decay_rates[head_] * softplus;
    token.decay = forgetting > 30 ? 0 : std::exp(-forgetting);
    token.strength = 1 / (1 + std::exp(-controls[1]));
  }

  /// Passes the `count` lines after the history through the matrix, and makes them the history.
  void advance(float* matrix, int count) {
    if (count == 0) return;
    Token tokens[kRun];
    for (int i = 0; i < count; ++i) prepare(lines_ + i * line_, tokens[i]);
    for (int column = 0; column < shape_.value_size; column += kStrip) {
      for (int i = 0; i < count; ++i) {
        update_strip(matrix + column * shape_.key_size, tokens[i], shape_.key_size, column,
                     outputs_[i] + column);
      }
    }
    std::copy(lines_ + count * line_, lines_ + (count + history_) * line_, lines_);
  }

  void emit(size_t first, int count) {
    const int size = shape_.value_size;
    for (int i = 0; i < count; ++i) {
      const float* const gates = net_.inputs + (first + i) * net_.input_stride + shape_.channels();
      rms_norm(outputs_[i], net_.norm_weight, net_.norm_epsilon, outputs_[i], size);
      apply_gate(gates + head_ * size, outputs_[i], kSilu,
                 net_.output + ((first + i) * shape_.value_heads + head_) * size, size);
    }
  }

  struct Channels {
    int first, size;
  };

  const DeltaNet& net_;
  const DeltaShape shape_;
  const int head_;
  const int history_ = shape_.taps - 1;
  const int line_ = shape_.line_floats();
  std::array<Channels, 3> parts_;  ///< Its query, key and value among the layer's channels.
  HWY_ALIGN float lines_[(DeltaShape::kMaxTaps - 1 + kRun) * (kMaxChannels + DeltaShape::kPadding)];
  HWY_ALIGN float outputs_[kRun][DeltaShape::kMaxSize];
};

void run_head(const DeltaNet& net, const KvRow& row, int head) { Head(net, head).run(row); }

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(run_head);

void run_delta_net(const DeltaNet& net, ThreadPool& pool) {
  const int heads = net.shape.value_heads;
  pool.run(static_cast<int>(net.rows.size()) * heads, [&](int task, int) {
    HWY_DYNAMIC_DISPATCH(run_head)(net, net.rows[task / heads], task % heads);
  });
}

}  // namespace treadle::cpu
#endif
