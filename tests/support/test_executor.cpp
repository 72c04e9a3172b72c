#include "support/test_executor.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace treadle::test {
namespace {

void require(bool condition, const char* rule) {
  if (!condition) fail("test executor: {}", rule);
}

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash + value + 1) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

uint64_t hash_of(std::span<const TokenId> tokens) {
  uint64_t hash = 0;
  for (const TokenId token : tokens) hash = mix(hash, token);
  return hash;
}

}  // namespace

TokenId hash_model_token(std::span<const TokenId> context, const SamplingParams& params,
                         int vocabulary, std::span<const uint32_t> mask) {
  const uint64_t hash = mix(hash_of(context), params.temperature > 0 ? *params.seed : 0);
  auto token = static_cast<TokenId>((hash >> 8) % vocabulary);
  const auto earlier = std::find(context.rbegin() + 1, context.rend(), context.back());
  if (hash % 8 != 0 && earlier != context.rend()) token = *earlier.base();

  for (int tries = 0; tries < vocabulary; ++tries, token = (token + 1) % vocabulary) {
    if (mask.empty() || (mask[token / 32] >> token % 32 & 1) != 0) return token;
  }
  return -1;
}

float hash_model_logprob(std::span<const TokenId> context, TokenId token) {
  return -static_cast<float>(mix(hash_of(context), token) >> 40) / (1 << 20);
}

TestExecutor::TestExecutor(TestExecutorOptions options)
    : options_(std::move(options)),
      layout_{.vocabulary = options_.vocabulary,
              .max_model_len = options_.max_model_len,
              .page_size = options_.page_size,
              .page_count = options_.page_count,
              .page_bytes = options_.page_size,
              .slot_count = options_.max_sequences + options_.snapshot_slots,
              .ring_bytes = options_.window,
              .ring_rewind = options_.page_size + 2 * (kMaxDrafts + 1),
              .max_sequences = options_.max_sequences,
              .max_step_tokens = options_.max_step_tokens,
              .max_step_outputs = std::max({options_.max_step_outputs, options_.max_sequences,
                                            kMaxDrafts + 1, options_.state_chunk}),
              .state_bytes = options_.recurrent ? 1 : 0,
              .state_chunk = options_.state_chunk},
      pages_(layout_.page_count),
      slots_(layout_.slot_count) {
  // The shortest ring that the layout allows.
  const int ring_length = options_.window > 0 ? options_.window - 1 + layout_.ring_rewind : 0;
  for (Slot& slot : slots_) slot.ring.resize(ring_length);
}

void TestExecutor::submit(const Step& step) {
  require(queue_.size() < kStepsInFlight, "too many steps in flight");
  require(queue_.empty() || !queue_.back().awaits_masks(), "a step overtakes masks");
  check_shape(step);
  check_writes(step);

  Queued& queued = queue_.emplace_back(Queued{.step = step});
  for (Row& row : queued.step.rows) {
    row.pages = queued.pages.emplace_back(row.pages.begin(), row.pages.end());
  }
  for (const Admission& admission : step.admissions) {
    require(admission.params->seed.has_value(), "an admission has no seed");
    queued.admitted.push_back({.admission = admissions_++,
                               .params = *admission.params,
                               .history = {admission.history.begin(), admission.history.end()},
                               .prompt_length = admission.prompt_length});
  }
}

void TestExecutor::masks_ready() {
  require(!queue_.empty() && queue_.back().awaits_masks(), "masks that no step waits for");
  Queued& queued = queue_.back();
  queued.masks.assign(queued.step.masks.begin(), queued.step.masks.end());
  queued.step.masks = queued.masks;
}

void TestExecutor::check_shape(const Step& step) const {
  const auto is_slot = [&](SlotId s) {
    return index_of(s) >= 0 && index_of(s) < layout_.slot_count;
  };
  for (const RingCopy& copy : step.ring_copies) {
    require(layout_.slot_bytes() > 0, "a copy, but slots hold nothing");
    require(is_slot(copy.from) && is_slot(copy.to) && copy.from != copy.to, "a bad ring copy");
  }
  std::set<SlotId> slots, snapshots;
  int tokens = 0;
  int outputs = 0;
  for (const Row& row : step.rows) {
    require(is_slot(row.slot) && slots.insert(row.slot).second, "a bad or repeated slot");
    require(row.snapshot_after == 0 || snapshots.insert(row.snapshot).second,
            "a slot takes two snapshots");
    const int end = row.start + row.count;
    require(row.start >= 0 && row.count > 0 && end <= layout_.max_model_len, "bad positions");
    require(std::ssize(row.pages) * layout_.page_size >= end, "too few pages");
    for (const PageId page : row.pages) {
      require(index_of(page) >= 0 && index_of(page) < layout_.page_count, "a page out of range");
    }
    require(row.drafts >= 0 && row.drafts <= kMaxDrafts && row.drafts < row.count, "bad drafts");
    require(row.drafts == 0 || (row.samples && !row.scores), "drafts that are not verified");
    require(!row.continues || row.count == 1 + row.drafts, "a chunk that continues");
    require(row.mask < 0 || (row.mask + 1 + row.drafts) * ceil_div(layout_.vocabulary, 32) <=
                                std::ssize(step.masks),
            "a mask out of range");
    tokens += row.count;
    outputs += row.output_count();
  }
  for (const SlotId slot : snapshots) require(!slots.contains(slot), "a snapshot in a row's slot");
  require(std::ssize(slots) <= layout_.max_sequences, "too many rows");
  require(tokens == std::ssize(step.tokens), "the counts do not add up to the tokens");
  require(tokens <= layout_.max_step_tokens, "too many tokens");
  require(outputs <= layout_.max_step_outputs, "too many outputs");
  for (const TokenId token : step.tokens) {
    require(token >= 0 && token < layout_.vocabulary, "a token out of range");
  }
}

/// A page that one slot writes is named by no other, in this step or in one still in flight.
void TestExecutor::check_writes(const Step& step) const {
  std::map<PageId, SlotId> writers;
  for (const Row& row : step.rows) {
    for (int p = std::max(row.start, row.write_from); p < row.start + row.count; ++p) {
      const auto writer = writers.emplace(row.pages[p / layout_.page_size], row.slot).first;
      require(writer->second == row.slot, "two rows write one page");
    }
  }
  for (const Step* other : {&step, queue_.empty() ? &step : &queue_.back().step}) {
    for (const Row& row : other->rows) {
      for (const PageId page : row.pages) {
        const auto writer = writers.find(page);
        require(writer == writers.end() || writer->second == row.slot, "a shared page is written");
      }
    }
  }
}

StepResult TestExecutor::wait() {
  require(!queue_.empty(), "no step in flight");
  Queued& queued = queue_.front();
  require(!queued.awaits_masks(), "a step would wait for its masks for ever");
  const Step& step = queued.step;
  if (options_.before_step) options_.before_step(step);

  for (const RingCopy& copy : step.ring_copies) {
    slots_[index_of(copy.to)].ring = slots_[index_of(copy.from)].ring;
    slots_[index_of(copy.to)].state = slots_[index_of(copy.from)].state;
  }
  for (size_t i = 0; i < step.admissions.size(); ++i) {
    Slot& slot = slots_.at(index_of(step.admissions[i].slot));
    queued.admitted[i].ring = std::move(slot.ring);
    queued.admitted[i].state = std::move(slot.state);
    slot = std::move(queued.admitted[i]);
  }
  rows_.clear();
  tokens_.clear();
  logprobs_.clear();
  top_.clear();
  std::span<const TokenId> tokens = step.tokens;
  for (const Row& row : step.rows) {
    run(step, row, tokens.first(row.count));
    tokens = tokens.subspan(row.count);
  }
  queue_.pop_front();
  return {.rows = rows_, .tokens = tokens_, .logprobs = logprobs_, .top = top_};
}

/// The tokens before `start`, if the pages and the ring agree that they were computed in order.
std::vector<TokenId> TestExecutor::read_context(const Row& row, int start) const {
  const Slot& slot = slots_[index_of(row.slot)];
  const auto& ring = slot.ring;
  std::vector<TokenId> context;
  uint64_t hash = 0;
  for (int p = 0; p < start; ++p) {
    const auto& entries = pages_[index_of(row.pages[p / layout_.page_size])].entries;
    require(p % layout_.page_size < std::ssize(entries), "a position is read before it is written");
    const Entry& entry = entries[p % layout_.page_size];
    hash = mix(hash, entry.token);
    require(entry.hash == hash, "a page belongs to another prefix");
    require(entry.chunked == (p < chunked_end(slot)), "a page was computed in the other form");
    require(p <= start - options_.window || ring[p % ring.size()].hash == hash, "a wrong ring");
    context.push_back(entry.token);
  }
  return context;
}

void TestExecutor::write(const Row& row, std::span<const TokenId> context, int start) {
  Slot& slot = slots_[index_of(row.slot)];
  uint64_t hash = hash_of(context.first(start));
  for (int p = start; p < std::ssize(context); ++p) {
    hash = mix(hash, context[p]);
    if (!slot.ring.empty()) slot.ring[p % slot.ring.size()] = {context[p], hash};
    Page& page = pages_[index_of(row.pages[p / layout_.page_size])];
    const int offset = p % layout_.page_size;
    if (p < row.write_from) {
      require(page.entries.at(offset).hash == hash, "a shared page holds other tokens");
      continue;
    }
    if (offset == 0) page.writer = slot.admission;
    // A draft model's slot is admitted again in mid-sequence.
    require(page.writer == slot.admission || options_.error_period > 0, "a page is rewritten");
    page.entries.resize(offset);
    page.entries.push_back({context[p], hash, p < start + row.chunked});
  }
}

int TestExecutor::chunked_end(const Slot& slot) const {
  const int chunk = options_.state_chunk;
  return chunk == 0 ? 0 : slot.prompt_length / chunk * chunk;
}

/// The state must be that of the context, with each position in the form that the prompt's length
/// gives it.
void TestExecutor::advance_state(const Row& row, std::span<const TokenId> context, int start) {
  Slot& slot = slots_[index_of(row.slot)];
  State& state = slot.state;
  if (start == 0) state = {.hashes = {hash_of({})}};
  const int kept = start - state.position;
  require(kept >= 0 && kept < std::ssize(state.hashes), "a state at another position");
  require(state.hashes[kept] == hash_of(context.first(start)), "the state of another prefix");
  require(state.chunked == std::min(start, chunked_end(slot)), "a state in the other form");
  if (row.chunked > 0) {
    require(start % options_.state_chunk == 0 && row.chunked % options_.state_chunk == 0,
            "a chunk is not whole");
    require(!row.continues && state.hashes.size() == 1, "a chunk follows drafts");
  }
  if (row.snapshot_after > 0) {
    require(row.snapshot_after <= row.chunked && row.snapshot_after % options_.state_chunk == 0 &&
                options_.window == 0,
            "a snapshot where a row cannot take one");
    const int position = start + row.snapshot_after;
    State& snapshot = slots_.at(index_of(row.snapshot)).state;
    snapshot = {.hashes = {hash_of(context.first(position))}};
    snapshot.position = snapshot.chunked = position;
  }
  state.position = start + row.count - row.drafts;
  state.chunked += row.chunked;
  state.hashes.clear();
  for (int i = 0; i <= row.drafts; ++i) {
    state.hashes.push_back(hash_of(context.first(state.position + i)));
  }
}

void TestExecutor::run(const Step& step, const Row& row, std::span<const TokenId> tokens) {
  Slot& slot = slots_[index_of(row.slot)];
  require(slot.admission >= 0, "a slot was never admitted");
  const int start = row.continues ? slot.cursor : row.start;
  require(start >= 0, "a row continues from one that drew nothing");
  require(start <= row.start && start >= row.start - 2 * kMaxDrafts, "a start out of bounds");

  std::vector<TokenId> context = read_context(row, start);
  context.insert(context.end(), tokens.begin(), tokens.end());
  if (row.continues) context[start] = slot.last_token;
  require(row.chunked == std::clamp(chunked_end(slot) - start, 0, row.count), "the wrong form");
  if (options_.recurrent) advance_state(row, context, start);
  write(row, context, start);

  RowResult result{.first_output = static_cast<int>(tokens_.size())};
  const int end = start + row.count;
  for (int p = start + 1; row.scores && p <= end - (row.samples ? 1 : 0); ++p) {
    emit(slot, std::span(context).first(p), p < end ? context[p] : row.successor);
  }
  slot.cursor = -1;
  for (int index = 0; row.samples; ++index) {
    const auto seen = std::span(context).first(end - row.drafts + index);
    const TokenId token = draw(step, row, seen, index);
    result.failed |= token < 0;
    slot.cursor = static_cast<int>(seen.size());
    slot.last_token = std::max(token, 0);
    slot.history.push_back(slot.last_token);
    emit(slot, seen, slot.last_token);
    if (index == row.drafts || token != context[seen.size()]) break;
  }
  if (row.keep_distribution >= 0) distributions_.at(row.keep_distribution) = slot.last_token;

  result.count = static_cast<int>(tokens_.size()) - result.first_output;
  rows_.push_back(result);
  const size_t outputs = result.first_output + row.output_count();
  tokens_.resize(outputs, -1);
  logprobs_.resize(outputs);
  top_.resize(outputs * kMaxTopLogprobs);
  for (int i = 0; row.draft_distribution >= 0 && i < row.drafts; ++i) {
    require(step.draft_distributions[row.draft_distribution + i] == context[end - row.drafts + i],
            "a draft does not come from its distribution");
  }
}

TokenId TestExecutor::draw(const Step& step, const Row& row, std::span<const TokenId> context,
                           int index) const {
  const Slot& slot = slots_[index_of(row.slot)];
  const bool is_draft_model = options_.error_period > 0;
  if (!is_draft_model || slot.params.presence_penalty != 0) {
    require(std::ranges::equal(slot.history, context), "penalties would count the wrong tokens");
  }
  if (options_.script) return options_.script(context, slot.prompt_length);

  const int words = ceil_div(layout_.vocabulary, 32);
  const auto mask = row.mask < 0 ? std::span<const uint32_t>()
                                 : step.masks.subspan((row.mask + index) * words, words);
  const TokenId token = hash_model_token(context, slot.params, layout_.vocabulary, mask);
  const bool errs = is_draft_model && hash_of(context) % options_.error_period == 0;
  return errs ? (token + 1) % layout_.vocabulary : token;
}

void TestExecutor::emit(const Slot& slot, std::span<const TokenId> context, TokenId token) {
  const float logprob = hash_model_logprob(context, token);
  tokens_.push_back(token);
  logprobs_.push_back(logprob);
  for (int rank = 0; rank < slot.params.logprobs.value_or(0); ++rank) {
    top_.push_back({(token + rank) % layout_.vocabulary, logprob - static_cast<float>(rank)});
  }
  top_.resize(tokens_.size() * kMaxTopLogprobs);
}

}  // namespace treadle::test
