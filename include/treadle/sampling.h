#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "treadle/types.h"

namespace treadle {

/// Where a call's random numbers come from. Equal inputs, seeds and offsets give equal results.
struct Seeding {
  /// Row r takes a seed made from this and r. Row 0 takes it unchanged.
  uint64_t seed = 0;
  /// The position being drawn: use a new one for each draw from a seed.
  uint64_t offset = 0;
  /// [batch] or empty. Replaces `seed`, so that a row's place in the batch makes no difference.
  std::span<const uint64_t> seeds;
  /// [batch] or empty. Added to `offset`, so that a captured call can draw anew.
  std::span<const uint64_t> offsets;
};

/// One token per row. The filters apply in this order: temperature, min-p, top-k, top-p. Of equal
/// scores the lower id ranks first, and the first token is always kept.
struct SampleCall {
  /// [batch, vocabulary]. Give exactly one. Probabilities need not add up to 1.
  std::span<const float> logits;
  std::span<const Bf16> bf16_logits;
  std::span<const float> probabilities;

  /// Each is [batch], or empty for none.
  std::span<const float> temperature;  ///< 0 is greedy. Only with logits.
  std::span<const float> min_p;        ///< 0 is off.
  std::span<const int32_t> top_k;      ///< 0 or -1 is off, and 1 is greedy.
  std::span<const float> top_p;        ///< 1 is off, and 0 is greedy.
  /// Measure top-p on the whole row, not on what the other filters left.
  bool joint = false;

  Seeding seeding;

  std::span<TokenId> ids;  ///< [batch]. Its size is the size of the batch.
  /// [batch] or empty. 0, with id 0, for a row that has no eligible token, or NaN, or +infinity.
  std::span<uint8_t> valid;
};

/// Chain verification. Draft i is kept with probability min(1, target / draft) of its token. At the
/// first rejection a token is drawn from max(target - draft, 0); if there is none, from the last
/// target row. Position i takes the random numbers of offset + i.
struct VerifyCall {
  int drafts = 0;  ///< Per row.
  /// [batch, drafts]. An id outside the vocabulary is no draft: the chain ends there, with a draw
  /// from the target.
  std::span<const TokenId> draft_ids;
  std::span<const float> draft_probabilities;   ///< [batch, drafts, vocabulary]
  std::span<const float> target_probabilities;  ///< [batch, drafts + 1, vocabulary]

  Seeding seeding;

  std::span<TokenId> ids;  ///< [batch, drafts + 1]: the kept drafts, one more token, then -1.
  /// [batch]: the drafts kept. Its size is the size of the batch.
  std::span<int32_t> emitted;
  /// [batch] or empty: the drafts that passed their own test, even after a rejection.
  std::span<int32_t> accepted;
  /// [batch] or empty. 0 if the last token could not be drawn; it is then 0.
  std::span<uint8_t> valid;
};

/// Sampling and verification for one vocabulary on one device. A plan holds no memory and can be
/// shared between threads.
///
/// Every array, and the workspace, is contiguous and in the device's memory. On the CPU a call runs
/// on the calling thread. On CUDA it queues two kernels on `stream`, a cudaStream_t, and may be
/// captured in a graph. Calls allocate nothing, and throw InvalidArgument before they write
/// anything.
class SamplingPlan {
 public:
  static constexpr int kMaxVocabulary = 1 << 19;
  static constexpr int kMaxBatch = 65535;
  static constexpr int kMaxDrafts = 32;

  SamplingPlan(Device device, int max_batch, int vocabulary);

  /// Never `automatic`.
  Device device() const { return device_; }
  /// The scratch memory that one call at a time needs, aligned to 16 bytes. It may hold anything.
  size_t workspace_bytes() const;

  void sample(const SampleCall& call, std::span<std::byte> workspace, void* stream = nullptr) const;
  void verify(const VerifyCall& call, std::span<std::byte> workspace, void* stream = nullptr) const;

 private:
  Device device_;
  int max_batch_;
  int vocabulary_;
};

}  // namespace treadle
