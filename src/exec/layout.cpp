#include "exec/layout.h"

#include <algorithm>
#include <limits>
#include <string>

#include "base/error.h"
#include "base/integers.h"

namespace treadle {
namespace {

constexpr int kMaxSequences = 1 << 16;
constexpr int kMaxStepTokens = 1 << 20;
constexpr int kMaxThreads = 1024;

/// A snapshot is taken up to a page past the position that it serves, with two steps in flight.
int ring_rewind(int page_size) { return page_size + Executor::kStepsInFlight * (kMaxDrafts + 1); }

std::string mebibytes(int64_t bytes) {
  return fmt::format("{:.2f} MiB", static_cast<double>(bytes) / (1 << 20));
}

void check_range(std::string_view what, int64_t value, int64_t limit) {
  if (value < 0 || value > limit) {
    fail<InvalidArgument>("{}: expected 1 to {}, found {}", what, limit, value);
  }
}

void measure_keys_and_values(const ModelSpec& spec, KvType type, Layout& layout) {
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr || attention->borrows_state) continue;
    const int64_t position_bytes =
        int64_t{2} * attention->kv_heads * attention->head_size * (type == KvType::fp8 ? 1 : 2);
    if (attention->window == 0) {
      layout.page_bytes += position_bytes * layout.page_size;
    } else {
      layout.ring_bytes += position_bytes * ring_length(attention->window, layout.page_size);
    }
  }
}

/// What a context that the user did not ask for must leave to slots: an eighth of the budget, or
/// enough for a modest batch and its snapshots if a long context still fits beside that.
int64_t least_slot_bytes(int64_t budget, const Layout& layout) {
  constexpr int kModestSlots = 48;
  constexpr int kLongContext = 32768;
  const int64_t spare = budget - ceil_div(kLongContext, layout.page_size) * layout.page_bytes;
  return std::max(budget / 8, std::min({kModestSlots * layout.slot_bytes(), spare, budget / 2}));
}

/// Slots take what one sequence of the full context leaves, up to half of the budget.
void plan_slots(const ExecutorOptions& options, int64_t budget, Layout& layout) {
  layout.max_sequences = layout.slot_count = options.max_sequences;
  if (layout.slot_bytes() == 0) return;

  const int64_t context_bytes =
      ceil_div(layout.max_model_len, layout.page_size) * layout.page_bytes;
  const int64_t least = options.max_model_len == 0 ? least_slot_bytes(budget, layout) : 0;
  const int64_t most = layout.page_bytes == 0 ? budget : budget / 2;
  const int64_t slots = std::clamp(budget - context_bytes, least, most) / layout.slot_bytes();
  if (options.fit_sequences) {
    const int64_t running = options.snapshots ? slots * 2 / 3 : slots;
    layout.max_sequences = std::clamp<int64_t>(running, 1, options.max_sequences);
  }
  const int wanted = options.snapshots ? std::max(2 * layout.max_sequences, 16) : 0;
  layout.slot_count =
      layout.max_sequences + std::clamp<int64_t>(slots - layout.max_sequences, 0, wanted);
}

/// Every sequence at the full context, and as much again for cached prefixes.
int64_t useful_pages(const Layout& layout) {
  return std::min<int64_t>(
      int64_t{2} * layout.max_sequences * ceil_div(layout.max_model_len, layout.page_size),
      std::numeric_limits<int>::max() / layout.page_size);
}

}  // namespace

ExecutorOptions with_defaults(ExecutorOptions options, const ModelSpec& spec, int max_sequences,
                              int max_step_tokens) {
  check_range("the number of sequences", options.max_sequences, kMaxSequences);
  check_range("the number of tokens in a step", options.max_step_tokens, kMaxStepTokens);
  check_range("the number of threads", options.threads, kMaxThreads);
  if (options.max_step_tokens == 0) {
    options.max_step_tokens = std::max(max_step_tokens, options.max_sequences);
  }
  if (options.max_sequences == 0) {
    options.max_sequences = std::min(max_sequences, options.max_step_tokens);
    options.fit_sequences = true;
  }
  if (options.max_step_tokens < options.max_sequences) {
    fail<InvalidArgument>("a step of {} tokens cannot hold one for each of {} sequences",
                          options.max_step_tokens, options.max_sequences);
  }
  if (options.token_count <= 0 || options.token_count > spec.vocabulary()) {
    options.token_count = spec.vocabulary();
  }
  return options;
}

int max_step_outputs(const ExecutorOptions& options) {
  // Each output costs a row of logits, so only a small batch has room for every row's drafts.
  const int with_drafts = std::clamp(options.max_sequences * (kMaxDrafts + 1), 64, 256);
  return std::max(
      {options.max_sequences, kMaxDrafts + 1, std::min(with_drafts, options.max_step_tokens)});
}

int ring_length(int window, int page_size) {
  return round_up(window + ring_rewind(page_size), page_size);
}

int64_t memory_after_weights(int64_t weights, int64_t available) {
  if (weights > available) {
    fail("the model's weights need {:.2f} GB, but only {:.2f} GB of memory is available",
         weights / 1e9, available / 1e9);
  }
  return available - weights;
}

Layout plan_layout(const ModelSpec& spec, const ExecutorOptions& options, CacheGeometry geometry) {
  check_range("the context length of this model", options.max_model_len, spec.max_positions);
  check_range("the cache size in bytes", options.kv_cache_bytes, int64_t{1} << 50);
  const int64_t budget = options.kv_cache_bytes != 0 ? options.kv_cache_bytes
                                                     : std::max<int64_t>(geometry.free_bytes, 0);
  Layout layout{
      .vocabulary = spec.vocabulary(),
      .max_model_len = options.max_model_len != 0 ? options.max_model_len : spec.max_positions,
      .page_size = geometry.page_size,
      .ring_rewind = ring_rewind(geometry.page_size),
      .max_step_tokens = options.max_step_tokens,
      .max_step_outputs = max_step_outputs(options),
      .state_bytes = geometry.state_bytes,
      .state_chunk = geometry.state_bytes == 0 ? 0 : geometry.state_chunk,
  };
  if (options.max_step_tokens < layout.state_chunk) {
    fail<InvalidArgument>("a step of {} tokens cannot hold this model's chunks of {}",
                          options.max_step_tokens, layout.state_chunk);
  }
  measure_keys_and_values(spec, options.kv_type, layout);
  plan_slots(options, budget, layout);

  const int least_context = options.max_model_len != 0
                                ? options.max_model_len
                                : std::min(layout.page_size, spec.max_positions);
  const int64_t least_pages = ceil_div(least_context, layout.page_size);
  const int64_t least_bytes = least_pages * layout.page_bytes;
  const int64_t all_slots = layout.slot_count * layout.slot_bytes();
  if (least_bytes + all_slots > budget) {
    const auto* kind = layout.state_bytes == 0 ? "sliding windows" : "recurrent states";
    const std::string slots = all_slots == 0
                                  ? ""
                                  : fmt::format(" and the {} of {} sequences need {}", kind,
                                                layout.slot_count, mebibytes(all_slots));
    fail(
        "the KV cache has {}, but a context of {} tokens needs {}{}: ask for less, or give the "
        "cache more memory",
        mebibytes(budget), least_context, mebibytes(least_bytes), slots);
  }

  if (50 * geometry.page_gap < layout.page_bytes &&
      least_bytes + least_pages * geometry.page_gap + all_slots <= budget) {
    layout.page_gap = geometry.page_gap;
  }
  int64_t pages = useful_pages(layout);
  if (layout.page_bytes != 0) pages = std::min(pages, (budget - all_slots) / layout.page_stride());
  layout.page_count = static_cast<int>(pages);
  layout.max_model_len = std::min(layout.max_model_len, layout.page_count * layout.page_size);
  return layout;
}

}  // namespace treadle
