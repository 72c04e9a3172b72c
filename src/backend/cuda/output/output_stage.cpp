#include "backend/cuda/output/output_stage.h"

#include <array>
#include <cstring>

#include "backend/cuda/output/kernels.h"
#include "backend/cuda/output/staging.h"
#include "backend/cuda/runtime/device.h"

namespace treadle::cuda {
namespace {

using namespace sampling;

size_t step_bytes(size_t outputs) { return sizeof(OutputStep) + outputs * sizeof(OutputJob); }

size_t mask_words(const Layout& layout) {
  return size_t{1} * layout.max_step_outputs * ceil_div(layout.vocabulary, 32);
}

/// Points the arrays of `params` into the memory at `base`, and returns how much they take.
size_t lay_out(const ExecutorOptions& options, const Layout& layout, std::byte* base,
               OutputParams& params) {
  size_t used = 0;
  const auto take = [&]<class T>(T*& array, size_t count) {
    if (base != nullptr) array = reinterpret_cast<T*>(base + used);
    used += round_up(count * sizeof(T), 256);
  };
  const size_t outputs = layout.max_step_outputs;
  const size_t slots = layout.slot_count;
  take(params.step, ceil_div(step_bytes(outputs), sizeof(OutputStep)));
  take(params.summaries, outputs * tile_count(layout.vocabulary));
  take(params.drawn, outputs);
  take(params.finished, outputs);
  take(params.arrays.marks, slots * mark_stride(layout.vocabulary));
  take(params.arrays.specials, slots * kMaxSpecialTokens);
  take(params.arrays.masks, mask_words(layout));
  take(params.arrays.distributions, size_t{1} * options.distributions * layout.vocabulary);
  return used;
}

/// The host's side of a step in flight.
struct Frame {
  explicit Frame(size_t outputs)
      : step(make_pinned_array<std::byte>(step_bytes(outputs))),
        tokens(make_pinned_array<TokenId>(outputs)),
        logprobs(make_pinned_array<float>(outputs)),
        top(make_pinned_array<TokenLogprob>(outputs * kMaxTopLogprobs)) {}

  OutputPlan plan;
  Staging staging;
  PinnedArray<std::byte> step;
  PinnedArray<TokenId> tokens;
  PinnedArray<float> logprobs;
  PinnedArray<TokenLogprob> top;
};

OutputNeeds needs_of(std::span<const OutputJob> jobs) {
  OutputNeeds needs;
  for (const OutputJob& job : jobs) {
    needs.sweeps |= may_sweep(job);
    needs.extras |= job.has_processors() || job.uses_distributions();
    needs.logprobs |= job.top_logprobs >= 0;
  }
  return needs;
}

void upload(const void* to, const void* from, size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(const_cast<void*>(to), from, bytes, cudaMemcpyHostToDevice, stream));
}

}  // namespace

struct OutputStage::State {
  State(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs)
      : layout(layout),
        planner(layout),
        params{describe_outputs(options, layout, inputs)},
        memory(make_device_array<std::byte>(device_bytes(options, layout))) {
    lay_out(options, layout, memory.get(), params);
    for (int i = 0; i < Executor::kStepsInFlight; ++i) frames.emplace_back(layout.max_step_outputs);
  }

  Layout layout;
  OutputPlanner planner;
  OutputParams params;
  DeviceArray<std::byte> memory;
  std::vector<Frame> frames;
  size_t prepared = 0;
  size_t collected = 0;
  OutputNeeds needs;  // Of the last step prepared.
};

int64_t OutputStage::device_bytes(const ExecutorOptions& options, const Layout& layout) {
  OutputParams unused;
  return lay_out(options, layout, nullptr, unused);
}

OutputStage::OutputStage(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs)
    : state_(std::make_unique<State>(options, layout, inputs)) {}

OutputStage::~OutputStage() = default;

uint32_t OutputStage::prepare(const Step& step, cudaStream_t stream) {
  State& state = *state_;
  if (step.masks.size() > mask_words(state.layout)) {
    fail("a step can have at most {} masks", state.layout.max_step_outputs);
  }
  Frame& frame = state.frames[state.prepared++ % state.frames.size()];
  frame.staging.clear();
  for (const Admission& admission : step.admissions) {
    if (const SlotContents* contents = state.planner.admit(admission)) {
      launch_admission(state.params.arrays, index_of(admission.slot),
                       frame.staging.add(std::span(contents->marks)),
                       frame.staging.add(std::span(contents->specials)), stream);
    }
  }

  state.planner.plan(step, frame.plan);
  const std::span<const OutputJob> jobs = frame.plan.jobs;
  const OutputStep header{static_cast<int>(jobs.size()), step.draft_distributions,
                          frame.tokens.get(), frame.logprobs.get(), frame.top.get()};
  std::memcpy(frame.step.get(), &header, sizeof header);
  std::ranges::copy(std::as_bytes(jobs), &frame.step[sizeof header]);
  upload(state.params.step, frame.step.get(), step_bytes(jobs.size()), stream);

  state.needs = needs_of(jobs);
  return state.needs.sweeps | state.needs.extras << 1 | state.needs.logprobs << 2;
}

void OutputStage::upload_masks(std::span<const uint32_t> masks, cudaStream_t stream) {
  Frame& frame = state_->frames[(state_->prepared - 1) % state_->frames.size()];
  upload(state_->params.arrays.masks, frame.staging.add(masks).data(), masks.size_bytes(), stream);
}

void OutputStage::launch(int capacity, cudaStream_t stream) {
  capacity = std::min(capacity, state_->layout.max_step_outputs);
  if (capacity > 0) launch_outputs(state_->params, state_->needs, capacity, stream);
}

StepResult OutputStage::collect() {
  Frame& frame = state_->frames[state_->collected++ % state_->frames.size()];
  const size_t outputs = frame.plan.jobs.size();
  const std::span tokens(frame.tokens.get(), outputs);
  const std::span logprobs(frame.logprobs.get(), outputs);
  frame.plan.settle(tokens, logprobs);
  return {frame.plan.rows, tokens, logprobs, {frame.top.get(), outputs * kMaxTopLogprobs}};
}

const float* OutputStage::distributions() const { return state_->params.arrays.distributions; }

}  // namespace treadle::cuda
