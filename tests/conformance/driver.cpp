#include "conformance/driver.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace treadle::conformance {

Tokens random_tokens(int count, int vocabulary, unsigned seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % vocabulary);
  tokens[count / 2] = vocabulary - 1;
  return tokens;
}

double relative_error(std::span<const float> found, std::span<const float> expected) {
  const double mean = std::reduce(expected.begin(), expected.end(), 0.0) / expected.size();
  double error = 0, spread = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (double{found[i]} - expected[i]) * (double{found[i]} - expected[i]);
    spread += (expected[i] - mean) * (expected[i] - mean);
  }
  return std::isnan(error / spread) ? INFINITY : std::sqrt(error / spread);
}

testing::AssertionResult same_bits(const Logits& found, const Logits& expected) {
  if (found.empty()) return testing::AssertionFailure() << "there are no logits to compare";
  std::string first_few;
  int differing = 0;
  double worst = 0;
  for (const auto& [position, logits] : found) {
    const std::vector<float>& wanted = expected.at(position);
    const double error = relative_error(logits, wanted);
    if (error == 0 && std::memcmp(logits.data(), wanted.data(), 4 * wanted.size()) == 0) continue;
    worst = std::max(worst, error);
    if (++differing <= 6) first_few += fmt::format(" {} ({:.1e})", position, error);
  }
  if (differing == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format(
             "{} of {} positions from {} to {} differ, by a relative {:.1e} at most; the first:{}",
             differing, found.size(), found.begin()->first, found.rbegin()->first, worst,
             first_few);
}

std::vector<float> logits_at(const StepResult& result, size_t output, size_t vocabulary) {
  if ((output + 1) * vocabulary > result.logits.size()) {
    fail("output {} is past the result's {} logits", output, result.logits.size());
  }
  const auto logits = result.logits.subspan(output * vocabulary, vocabulary);
  return {logits.begin(), logits.end()};
}

Driver::Driver(Executor& executor, Pages pages) : executor_(executor), layout_(executor.layout()) {
  // Scattered pages are the last in the cache, where an offset is likeliest to overflow.
  const int count = std::min(layout_.page_count, 2048);
  const int first = pages == Pages::scattered ? layout_.page_count - count : 0;
  for (int page = first + count - 1; page >= first; --page) free_pages_.push_back(PageId{page});
  for (int slot = layout_.max_sequences - 1; slot >= 0; --slot) free_slots_.push_back(SlotId{slot});
  if (pages == Pages::contiguous) return;
  std::mt19937 random(7);
  std::ranges::shuffle(free_pages_, random);
  std::ranges::shuffle(free_slots_, random);
}

Sequence& Driver::open(Tokens tokens, int spare) {
  const size_t pages = ceil_div(tokens.size() + spare, layout_.page_size);
  if (free_slots_.empty() || free_pages_.size() < pages) fail("the test's cache is too small");
  Sequence& sequence = sequences_.emplace_back(Sequence{std::move(tokens), free_slots_.back()});
  free_slots_.pop_back();
  sequence.pages.assign(free_pages_.rbegin(), free_pages_.rbegin() + pages);
  free_pages_.resize(free_pages_.size() - pages);
  return sequence;
}

void Driver::close(const Sequence& sequence) {
  free_slots_.push_back(sequence.slot);
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
}

Row& Driver::add_row(Step& step, Sequence& sequence, int count) {
  if (count < 1 || count > sequence.left()) fail("the test asks for {} tokens", count);
  if (!std::exchange(sequence.admitted, true)) {
    step.admissions.push_back({sequence.slot, &sequence.params, sequence.tokens,
                               static_cast<int>(sequence.tokens.size())});
  }
  const int start = std::exchange(sequence.position, sequence.position + count);
  step.tokens.insert(step.tokens.end(), &sequence.tokens[start], &sequence.tokens[start] + count);
  return step.rows.emplace_back(Row{
      .slot = sequence.slot,
      .start = start,
      .count = count,
      .write_from = sequence.write_from,
      .pages = std::span(sequence.pages).first(ceil_div(start + count, layout_.page_size)),
      .chunked = std::clamp(sequence.chunked_end - start, 0, count),
  });
}

void Driver::step(const std::vector<Chunk>& chunks, std::vector<RingCopy> ring_copies) {
  Step step{.ring_copies = std::move(ring_copies), .wants_logits = true};
  int spare_outputs = layout_.max_step_outputs - static_cast<int>(chunks.size());
  for (const auto& [sequence, count, outputs] : chunks) {
    Row& row = add_row(step, *sequence, count);
    row.scores = outputs == Chunk::Outputs::all && count > 1 && count - 1 <= spare_outputs;
    row.samples = outputs != Chunk::Outputs::none && !row.scores;
    if (row.scores) spare_outputs -= count - 1;
  }
  executor_.submit(step);
  const StepResult result = executor_.wait();
  ASSERT_EQ(result.rows.size(), step.rows.size());
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Row& row = step.rows[index];
    EXPECT_EQ(result.rows[index].count, row.output_count()) << "row " << index;
    for (int i = 0; i < row.output_count(); ++i) {
      chunks[index].sequence->logits[row.start + row.count - row.output_count() + i] =
          logits_at(result, result.rows[index].first_output + i, layout_.vocabulary);
    }
  }
}

void Driver::advance(Sequence& sequence, int count) {
  const int most =
      layout_.max_step_outputs - layout_.max_step_outputs % std::max(layout_.state_chunk, 1);
  for (; count > 0; count -= most) step({{&sequence, std::min(count, most)}});
}

Logits Driver::run_alone(const Tokens& tokens, int chunked_end) {
  Sequence& sequence = open(tokens);
  sequence.chunked_end = chunked_end;
  advance(sequence, sequence.left());
  close(sequence);
  return std::move(sequence.logits);
}

}  // namespace treadle::conformance
