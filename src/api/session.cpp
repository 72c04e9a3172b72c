#include "treadle/session.h"

#include <algorithm>
#include <random>
#include <utility>

#include "api/check_step.h"
#include "backend/devices.h"
#include "base/error.h"
#include "base/integers.h"
#include "families/model.h"

namespace treadle {
namespace {

/// The positions, besides 0, at which a slot's rings and recurrent state can resume.
struct RingReach {
  int first = 0;
  int last = 0;
  bool holds_drafts = false;
};

struct Slot {
  bool begun = false;
  std::optional<int> logprobs;
  int position = 0;
  RingReach rings;
};

Row lower(const PackedRow& row) {
  return {.slot = row.slot,
          .start = row.start,
          .count = row.count,
          .write_from = row.write_from,
          .pages = row.pages,
          .samples = row.samples,
          .drafts = row.drafts,
          .scores = row.scores,
          .successor = row.successor,
          .chunked = row.chunked};
}

template <class T>
std::vector<T> copy_of(std::span<const T> values, size_t first, size_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

Session open_session(const std::filesystem::path& path, Device device,
                     const ExecutorOptions& options, Quantization quantization) {
  Model model = open_model(path, quantization);
  return Session(make_executor(device, model.spec, options), std::move(model.end_tokens));
}

}  // namespace

struct Session::State {
  std::unique_ptr<Executor> executor;
  std::vector<TokenId> end_tokens;
  const Layout& layout = executor->layout();
  std::vector<Slot> slots = std::vector<Slot>(layout.slot_count);

  Slot& slot(SlotId id) {
    check_slot(id, layout);
    return slots[index_of(id)];
  }

  StepResult run(const Step& step) const {
    executor->submit(step);
    return executor->wait();
  }

  void check_rings(SlotId id, int position) {
    const RingReach rings = slot(id).rings;
    if (layout.slot_bytes() == 0 || position == 0) return;
    if (position < rings.first || position > rings.last) {
      fail<InvalidArgument>("the {} of slot {} can resume at positions {} to {}, not at {}",
                            layout.state_bytes == 0 ? "rings" : "recurrent state", index_of(id),
                            rings.first, rings.last, position);
    }
  }

  void check_start(const Row& row) {
    const Slot& state = slot(row.slot);
    if (!state.begun) fail<InvalidArgument>("no sequence has begun in slot {}", index_of(row.slot));
    if (row.start != state.position) {
      fail<InvalidArgument>("slot {} is at position {}, but its row starts at {}",
                            index_of(row.slot), state.position, row.start);
    }
    check_rings(row.slot, row.start);
    if (row.chunked > 0 && row.start > 0 && state.rings.holds_drafts) {
      fail<InvalidArgument>("the row of slot {} follows one with drafts, so it cannot be chunked",
                            index_of(row.slot));
    }
  }

  void advance(const Row& row, const RowResult& result) {
    Slot& state = slot(row.slot);
    const int end = row.start + row.count;
    state.position = row.drafts == 0 ? end : end - row.drafts + result.count - 1;
    // Rejected drafts, and positions rolled back, have overwritten old entries all the same.
    const int first = row.start == 0 ? 0 : state.rings.first;
    const int rewind = layout.state_bytes == 0 ? layout.ring_rewind : row.drafts;
    state.rings = {std::max(first, end - rewind), state.position, row.drafts > 0};
  }

  RowOutput output(const Row& row, const RowResult& extent, const StepResult& result) {
    const std::optional<int> logprobs = slot(row.slot).logprobs;
    const size_t vocabulary = result.logits.empty() ? 0 : layout.vocabulary;
    RowOutput output{.failed = extent.failed};
    for (int i = extent.first_output; i < extent.first_output + extent.count; ++i) {
      Prediction& prediction = output.predictions.emplace_back(Prediction{result.tokens[i]});
      if (logprobs || row.scores) prediction.logprob = result.logprobs[i];
      if (logprobs > 0) prediction.top = copy_of(result.top, i * kMaxTopLogprobs, *logprobs);
      prediction.logits = copy_of(result.logits, i * vocabulary, vocabulary);
    }
    return output;
  }
};

Session::Session(const std::filesystem::path& path, Device device, const ExecutorOptions& options,
                 Quantization quantization)
    : Session(open_session(path, device, options, quantization)) {}

Session::Session(std::unique_ptr<Executor> executor, std::vector<TokenId> end_tokens)
    : state_(new State{std::move(executor), std::move(end_tokens)}) {}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

const Layout& Session::layout() const { return state_->layout; }
std::string Session::description() const { return state_->executor->description(); }
std::span<const TokenId> Session::end_tokens() const { return state_->end_tokens; }
int Session::position(SlotId slot) const { return state_->slot(slot).position; }

void Session::begin(SlotId slot, SamplingParams params, std::span<const TokenId> prompt,
                    std::span<const TokenId> generated) {
  Slot& state = state_->slot(slot);
  validate(params, layout().vocabulary);
  if (std::ssize(prompt) + std::ssize(generated) > layout().max_model_len) {
    fail<InvalidArgument>("a sequence of {} tokens is longer than the context of {}",
                          prompt.size() + generated.size(), layout().max_model_len);
  }
  std::vector<TokenId> history(prompt.begin(), prompt.end());
  history.insert(history.end(), generated.begin(), generated.end());
  check_tokens(history, layout());
  if (!params.seed) {
    std::random_device entropy;
    params.seed = std::uniform_int_distribution<uint64_t>()(entropy);
  }
  state_->run({.admissions = {{slot, &params, history, static_cast<int>(prompt.size())}}});
  state = {.begun = true, .logprobs = params.logprobs, .rings = state.rings};
}

std::vector<RowOutput> Session::step(const PackedStep& packed) {
  Step step{.tokens = {packed.tokens.begin(), packed.tokens.end()},
            .wants_logits = packed.wants_logits};
  std::ranges::transform(packed.rows, std::back_inserter(step.rows), lower);
  check_step(step, layout());
  for (Row& row : step.rows) {
    state_->check_start(row);
    row.pages = row.pages.first(ceil_div(row.start + row.count, layout().page_size));
    row.write_from = std::min(row.write_from, row.start + row.count);
  }

  const StepResult result = state_->run(step);
  std::vector<RowOutput> outputs;
  for (size_t i = 0; i < step.rows.size(); ++i) {
    state_->advance(step.rows[i], result.rows[i]);
    outputs.push_back(state_->output(step.rows[i], result.rows[i], result));
  }
  return outputs;
}

void Session::set_position(SlotId slot, int position) {
  if (position < 0 || position > layout().max_model_len) {
    fail<InvalidArgument>("expected a position from 0 to {}, found {}", layout().max_model_len,
                          position);
  }
  state_->check_rings(slot, position);
  state_->slot(slot).position = position;
}

void Session::copy_rings(SlotId from, SlotId to) {
  const Slot& source = state_->slot(from);
  Slot& target = state_->slot(to);
  if (layout().slot_bytes() == 0 || from == to) return;
  state_->run({.ring_copies = {{from, to}}});
  target.rings = source.rings;
}

}  // namespace treadle
