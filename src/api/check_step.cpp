#include "api/check_step.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/integers.h"

namespace treadle {
namespace {

int used_pages(const Row& row, const Layout& layout) {
  return ceil_div(row.start + row.count, layout.page_size);
}

void check_row(const Row& row, const Layout& layout) {
  check_slot(row.slot, layout);
  const auto within = [&](std::string_view field, int value, int low, int high) {
    if (value >= low && value <= high) return;
    fail<InvalidArgument>("the row of slot {}: {}: expected {} to {}, found {}", index_of(row.slot),
                          field, low, high, value);
  };
  within("start", row.start, 0, layout.max_model_len - 1);
  within("count", row.count, 1, layout.max_model_len - row.start);
  within("write_from", row.write_from, 0, layout.max_model_len);
  within("drafts", row.drafts, 0,
         row.samples && !row.scores ? std::min(kMaxDrafts, row.count - 1) : 0);
  within("successor", row.successor, 0, layout.vocabulary - 1);
  within("chunked", row.chunked, 0, layout.state_chunk == 0 ? 0 : row.count - row.drafts);
  if (row.chunked > 0 &&
      (row.chunked % layout.state_chunk != 0 || row.start % layout.state_chunk != 0)) {
    fail<InvalidArgument>("the row of slot {}: expected whole chunks of {}, found {} tokens at {}",
                          index_of(row.slot), layout.state_chunk, row.chunked, row.start);
  }
  if (std::ssize(row.pages) < used_pages(row, layout)) {
    fail<InvalidArgument>("the row of slot {}: {} positions need {} pages, found {}",
                          index_of(row.slot), row.start + row.count, used_pages(row, layout),
                          row.pages.size());
  }
  for (const PageId page : row.pages.first(used_pages(row, layout))) {
    within("page", index_of(page), 0, layout.page_count - 1);
  }
}

/// Rows run at once, so what one writes no other entry of any table may name.
void check_writes(std::span<const Row> rows, const Layout& layout) {
  std::unordered_map<PageId, int> mentions;
  for (const Row& row : rows) {
    const int first = std::max(row.start, row.write_from);
    if (first >= row.start + row.count) continue;
    for (int i = first / layout.page_size; i < used_pages(row, layout); ++i) {
      mentions[row.pages[i]] = 0;
    }
  }
  for (const Row& row : rows) {
    for (const PageId page : row.pages.first(used_pages(row, layout))) {
      const auto written = mentions.find(page);
      if (written != mentions.end() && ++written->second > 1) {
        fail<InvalidArgument>("page {} is written in a step that names it twice", index_of(page));
      }
    }
  }
}

void check_limit(std::string_view what, int64_t count, int limit) {
  if (count > limit) {
    fail<InvalidArgument>("a step takes at most {} {}, found {}", limit, what, count);
  }
}

}  // namespace

void check_slot(SlotId slot, const Layout& layout) {
  if (index_of(slot) < 0 || index_of(slot) >= layout.slot_count) {
    fail<InvalidArgument>("expected a slot from 0 to {}, found {}", layout.slot_count - 1,
                          index_of(slot));
  }
}

void check_tokens(std::span<const TokenId> tokens, const Layout& layout) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= layout.vocabulary) {
      fail<InvalidArgument>("expected a token from 0 to {}, found {}", layout.vocabulary - 1,
                            token);
    }
  }
}

void check_step(const Step& step, const Layout& layout) {
  if (step.rows.empty()) fail<InvalidArgument>("a step needs at least one row");
  check_limit("rows", std::ssize(step.rows), layout.max_sequences);
  check_limit("tokens", std::ssize(step.tokens), layout.max_step_tokens);

  std::unordered_set<SlotId> slots;
  int64_t tokens = 0;
  int64_t outputs = 0;
  for (const Row& row : step.rows) {
    check_row(row, layout);
    if (!slots.insert(row.slot).second) {
      fail<InvalidArgument>("slot {} has two rows", index_of(row.slot));
    }
    tokens += row.count;
    outputs += row.output_count();
  }
  if (tokens != std::ssize(step.tokens)) {
    fail<InvalidArgument>("the rows count {} tokens, but {} are given", tokens, step.tokens.size());
  }
  check_limit("outputs", outputs, layout.max_step_outputs);
  check_tokens(step.tokens, layout);
  check_writes(step.rows, layout);
}

}  // namespace treadle
