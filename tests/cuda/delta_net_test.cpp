// Both forms of the delta rule against a double-precision loop, and against themselves bit for bit.

#include "backend/cuda/kernels/delta_net.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "backend/cuda/backend.h"
#include "backend/cuda/step/step_block.h"
#include "cuda/device_arrays.h"

namespace treadle::cuda {
namespace {

constexpr int kSize = kDeltaSize;
constexpr int kKeyHeads = 2;
constexpr int kValueHeads = 6;
constexpr int kChannels = (2 * kKeyHeads + kValueHeads) * kSize;
constexpr int kOutputs = kValueHeads * kSize;
constexpr int kFirstGate = kChannels + kOutputs;
constexpr int kStride = kFirstGate + 64;
constexpr int kLength = 5 * kDeltaChunk + 11;
constexpr int kSlots = 3;
constexpr float kEpsilon = 1e-6F;

/// Tokens [start, start + count) of the one sequence that every slot runs.
struct Piece {
  int slot = 0;
  int start = 0;
  int count = 0;
  int chunked = 0;
  int drafts = 0;
  int wrong = 0;           ///< The last drafts, which are other tokens than the sequence's.
  int snapshot_after = 0;  ///< Chunks, for the next slot.
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(const double* a, const double* b) { return std::inner_product(a, a + kSize, b, 0.0); }

class CudaDeltaNet : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable()) GTEST_SKIP() << *reason;
    for (const float value : normal(kLength * kStride)) rows_.push_back(Bf16::from(value));
    taps_ = normal(kChannels * kDeltaTaps);
    norm_weight_ = normal(kSize);
    decay_bias_ = normal(kValueHeads);
    states_ = make_device_array<DeltaState>(size_t{kSlots} * kValueHeads);
    check(cudaMemset(states_.get(), 0xff, sizeof(DeltaState) * kSlots * kValueHeads));
  }

  /// Runs one step, and keeps the outputs of the tokens that are the sequence's.
  void run(const std::vector<Piece>& pieces) {
    std::vector<Bf16> rows;
    std::vector<int> positions, first_chunks;
    std::vector<DeltaRun> runs;
    std::vector<DeltaChunk> chunks;
    for (const auto& [slot, start, count, chunked, drafts, wrong, snapshot_after] : pieces) {
      const int first = positions.size();
      if (chunked > 0) first_chunks.push_back(chunks.size());
      for (int i = 0; i < chunked; i += kDeltaChunk) {
        chunks.push_back(
            {slot, first + i, i / kDeltaChunk, chunked / kDeltaChunk, snapshot_after, slot + 1});
      }
      if (count > chunked) runs.push_back({slot, first + chunked, count - chunked, drafts});
      for (int i = 0; i < count; ++i) {
        const auto row = rows_.begin() + int64_t{i < count - wrong ? start + i : i} * kStride;
        rows.insert(rows.end(), row, row + kStride);
        positions.push_back(start + i);
      }
    }
    StepBlock block;
    block.reset(3);
    block.put(0, runs);
    block.put(1, chunks);
    block.put(2, first_chunks);
    const auto lists = upload(std::vector(block.bytes().begin(), block.bytes().end()));
    const auto device_rows = upload(rows);
    const auto device_positions = upload(positions);
    const std::array vectors{upload(taps_), upload(decay_rates_), upload(decay_bias_),
                             upload(norm_weight_)};
    const auto output = upload(std::vector(positions.size() * kOutputs, Bf16::from(NAN)));
    const auto tiles = upload(std::vector(positions.size() * kChannels, Bf16::from(NAN)));
    const auto terms = make_device_array<ChunkTerms>(chunks.size() * kValueHeads + 1);
    Queue queue;
    run_delta_net(queue, {int(runs.size()), int(chunks.size()), int(first_chunks.size())},
                  {.weights = {kKeyHeads, kValueHeads, reinterpret_cast<float4*>(vectors[0].get()),
                               vectors[1].get(), vectors[2].get(), vectors[3].get(), kEpsilon},
                   .rows = device_rows.get(),
                   .row_stride = kStride,
                   .gates = device_rows.get() + kFirstGate,
                   .gate_stride = kStride,
                   .positions = device_positions.get(),
                   .states = states_.get(),
                   .slot_stride = kValueHeads,
                   .output = Panel::row_major(output.get(), kOutputs),
                   .runs = {lists.get(), 0},
                   .chunks = {lists.get(), 1},
                   .first_chunks = {lists.get(), 2},
                   .tiles = tiles.get(),
                   .terms = terms.get()});
    const std::vector<Bf16> found = download(output.get(), positions.size() * kOutputs);
    for (size_t first = 0; const Piece& piece : pieces) {
      outputs_[piece.slot].resize(size_t{kLength} * kOutputs, NAN);
      for (int i = 0; i < (piece.count - piece.wrong) * kOutputs; ++i) {
        outputs_[piece.slot][piece.start * kOutputs + i] = float(found[first * kOutputs + i]);
      }
      first += piece.count;
    }
  }

  /// Holds each head of each token to a share of its length, or of its terms' if they cancel.
  void expect_right(int slot, double tolerance) const {
    int failures = 0;
    for (int head = 0; head < kValueHeads; ++head) {
      std::vector<double> matrix(size_t{kSize} * kSize);
      for (int token = 0; token < kLength; ++token) {
        double error = 0, length = 0;
        const auto [output, cancellation] = step(matrix, token, head);
        for (int i = token * kOutputs + head * kSize; const double x : output) {
          error += std::pow(outputs_[slot][i++] - x, 2);
          length += x * x;
        }
        const double share = std::sqrt(error / length) / std::max(1.0, cancellation);
        EXPECT_LE(share, tolerance) << "head " << head << ", token " << token;
        if (!(share <= tolerance) && ++failures == 8) return;
      }
    }
  }

  void expect_same(int slot, int other, int first_token = 0) const {
    for (int i = first_token * kOutputs; i < kLength * kOutputs; ++i) {
      ASSERT_EQ(outputs_[slot][i], outputs_[other][i])
          << "token " << i / kOutputs << ", column " << i % kOutputs;
    }
  }

 private:
  using Head = std::array<double, kSize>;

  std::vector<float> normal(int count) {
    std::vector<float> values(count);
    for (std::normal_distribution<float> draw; float& value : values) value = draw(random_);
    return values;
  }

  double input(int token, int row) const {
    return token < 0 ? 0 : float(rows_[token * kStride + row]);
  }

  Head convolve(int token, int head, bool unit) const {
    Head values{};
    for (int i = 0, channel = head * kSize; i < kSize; ++i, ++channel) {
      for (int tap = 0; tap < kDeltaTaps; ++tap) {
        values[i] +=
            taps_[channel * kDeltaTaps + tap] * input(token + 1 - kDeltaTaps + tap, channel);
      }
      values[i] *= sigmoid(values[i]);
    }
    const double length = unit ? std::sqrt(dot(values.data(), values.data()) + 1e-6) : 1;
    for (double& value : values) value /= length;
    return values;
  }

  /// `matrix` is [value, key]. Also gives how much longer the output's terms are than their sums.
  std::pair<Head, double> step(std::vector<double>& matrix, int token, int head) const {
    const int key_head = head / (kValueHeads / kKeyHeads);
    const Head query = convolve(token, key_head, true);
    const Head key = convolve(token, kKeyHeads + key_head, true);
    const Head value = convolve(token, 2 * kKeyHeads + head, false);
    const double decay = std::pow(1 + std::exp(input(token, kFirstGate + head) + decay_bias_[head]),
                                  -decay_rates_[head]);
    const double strength = sigmoid(input(token, kFirstGate + kValueHeads + head));
    Head output;
    double terms = 0;
    for (size_t i = 0; i < kSize; ++i) {
      double* row = &matrix[i * kSize];
      const double change = strength * (value[i] - decay * dot(row, key.data()));
      for (int j = 0; j < kSize; ++j) {
        row[j] = row[j] * decay + key[j] * change;
        terms += row[j] * query[j] * row[j] * query[j] / kSize;
      }
      output[i] = dot(row, query.data()) / std::sqrt(kSize);
    }
    const double squares = dot(output.data(), output.data());
    const double rms = std::sqrt(squares / kSize + kEpsilon);
    for (int i = 0; i < kSize; ++i) {
      const double gate = input(token, kChannels + head * kSize + i);
      output[i] *= norm_weight_[i] / rms * gate * sigmoid(gate);
    }
    return {output, std::sqrt(terms / squares)};
  }

  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed)
  std::vector<Bf16> rows_;
  std::vector<float> taps_, norm_weight_, decay_bias_;
  /// From heads that forget nothing in a chunk to one that forgets all at once.
  std::vector<float> decay_rates_{0.001F, 0.01F, 0.05F, 0.3F, 2, 16};
  DeviceArray<DeltaState> states_;
  std::array<std::vector<float>, kSlots> outputs_;
};

TEST_F(CudaDeltaNet, TheRecurrenceIsRightAndTheSameForAnyRows) {
  run({{0, 0, kLength}, {2, 0, 1}});
  expect_right(0, 0x1p-8);
  for (int start = 1, count = 1; start < kLength; start += count++) {
    run({{2, start, std::min(count, kLength - start)}});
  }
  expect_same(0, 2);
}

TEST_F(CudaDeltaNet, DraftsThatAreKeptOrTakenBackChangeNoBit) {
  run({{0, 0, kLength}});
  for (int start = 0, turn = 0; start < kLength; ++turn) {
    const int drafts = std::min(turn % (kMaxDrafts + 1), kLength - start - 1);
    const int wrong = turn / (kMaxDrafts + 1) % (drafts + 1);
    run({{.slot = 1, .start = start, .count = 1 + drafts, .drafts = drafts, .wrong = wrong}});
    start += 1 + drafts - wrong;
  }
  expect_same(0, 1);
}

TEST_F(CudaDeltaNet, ChunksAreRightAndTheSameForAnyRows) {
  run({{1, 0, 64, 64}, {0, 0, kLength, 320}});
  expect_right(0, 0x1p-6);
  run({{2, 0, 3}, {1, 64, 192, 192}});
  run({{.slot = 1, .start = 256, .count = 67, .chunked = 64, .drafts = 3, .wrong = 1}});
  run({{1, 322, kLength - 322}});
  expect_same(0, 1);
}

TEST_F(CudaDeltaNet, ASnapshotInsideARowResumesWithTheSameBits) {
  run({{.slot = 1, .count = kLength, .chunked = 320, .snapshot_after = 2}});
  run({{2, 128, kLength - 128, 192}});
  expect_same(1, 2, 128);
}

TEST_F(CudaDeltaNet, ChunksCanFollowTheRecurrence) {
  run({{1, 0, 64}});
  run({{1, 64, kLength - 64, 128}});
  expect_right(1, 0x1p-6);
}

}  // namespace
}  // namespace treadle::cuda
