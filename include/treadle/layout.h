#pragma once

#include <cstdint>

namespace treadle {

/// The most drafted tokens that one row may carry.
inline constexpr int kMaxDrafts = 7;

enum class KvType { bf16, fp8 };

/// What the user asks of a back end. Zero lets the back end choose.
struct ExecutorOptions {
  int max_model_len = 0;  ///< Default: the model's context, or as much of it as the cache holds.
  int max_sequences = 0;
  int max_step_tokens = 0;
  int64_t kv_cache_bytes = 0;  ///< Pages and slots together. Default: from free memory.
  double gpu_memory_utilization = 0.9;
  KvType kv_type = KvType::bf16;
  bool snapshots = true;  ///< Reserve slots for snapshots.
  int token_count = 0;    ///< Ids from here up are never drawn. Default: every row of the head.
  int distributions = 0;  ///< Size of `Executor::distributions()`.
  int threads = 0;        ///< CPU only.
  /// Lower `max_sequences` if memory is short. `with_defaults` sets this when it picks the number.
  bool fit_sequences = false;
  /// CPU only: integer and MXFP4 weights take inputs of 15 bits, not 8, and BF16 weights, keys
  /// and values take float32.
  bool precise_activations = false;
};

/// How a back end stores state, and the largest step that it takes.
struct Layout {
  int vocabulary = 0;  ///< Rows of the head.
  int max_model_len = 0;

  int page_size = 0;
  int page_count = 0;
  int64_t page_bytes = 0;

  /// Rows name at most `max_sequences` slots at a time; the others can hold snapshots.
  int slot_count = 0;
  int64_t ring_bytes = 0;  ///< Per slot. Zero if no layer slides.
  /// Rings that have seen `n` positions, rejected drafts included, can resume at any position from
  /// n - ring_rewind to n. At least page_size + 2 * (kMaxDrafts + 1).
  int ring_rewind = 0;

  int max_sequences = 0;
  int max_step_tokens = 0;
  int max_step_outputs = 0;  ///< At least `max_sequences`, and at least kMaxDrafts + 1.

  /// Per slot. Zero if no layer is recurrent. Such state resumes only where it stands, or up to its
  /// last row's drafts before that.
  int64_t state_bytes = 0;
  /// Recurrent layers can take a prompt in whole chunks of this many positions, a multiple of
  /// `page_size`. That is faster than the recurrence, and rounds differently. Zero if they cannot.
  int state_chunk = 0;

  int64_t page_gap = 0;  ///< Bytes left unused after each page.

  int64_t page_stride() const { return page_bytes + page_gap; }
  /// If this is not zero, pages alone cannot resume a sequence: it needs a snapshot of a slot.
  int64_t slot_bytes() const { return ring_bytes + state_bytes; }
};

}  // namespace treadle
