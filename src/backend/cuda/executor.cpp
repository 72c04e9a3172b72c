#include <array>
#include <atomic>
#include <map>
#include <optional>

#include "backend/cuda/backend.h"
#include "backend/cuda/kernels/kernel_names.h"
#include "backend/cuda/memory_plan.h"
#include "backend/cuda/output/output_stage.h"
#include "backend/cuda/runtime/graph.h"
#include "backend/cuda/runtime/profiler.h"
#include "backend/cuda/step/forward.h"
#include "backend/cuda/step/traffic.h"

namespace treadle::cuda {
namespace {

constexpr size_t kMostGraphs = 256;
/// In place of the output stage's variant, for a step that leaves that stage to `masks_ready`.
constexpr uint32_t kDrawsLater = ~0U;

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const ModelSpec& spec, const MemoryPlan& plan)
      : options_(plan.options),
        program_(lower(spec)),
        workspace_(program_, options_),
        layout_(plan.layout),
        cache_(program_, options_, layout_),
        planner_(program_, cache_),
        block_(make_unset_device_array<std::byte>(planner_.most_bytes(layout_))),
        cursors_(make_device_array<Cursor>(layout_.slot_count)),
        output_(options_, layout_, {workspace_.logits, program_.head.rows(), cursors_.get()}),
        traffic_(program_) {
    experts_used_[0] = 0;
    for (Flight& flight : flights_) {
      flight.block = make_pinned_array<std::byte>(planner_.most_bytes(layout_));
    }
    program_.weights.load();
  }

  ~CudaExecutor() override { cudaStreamSynchronize(stream_.get()); }

  std::string description() const override {
    cudaDeviceProp device{};
    check(cudaGetDeviceProperties(&device, 0));
    return fmt::format("CUDA: {}{}, with {:.2f} GB of weights", device.name,
                       device_traits().hopper ? "" : " (portable kernels)",
                       static_cast<double>(program_.weights.bytes()) * 1e-9);
  }

  const Layout& layout() const override { return layout_; }

  void submit(const Step& step) override {
    Flight& flight = flights_[submitted_++ % kStepsInFlight];
    flight.logit_count = 0;
    flight.profiled = false;
    for (const RingCopy& copy : step.ring_copies) cache_.copy_slot(copy, stream_.get());
    const uint32_t variant = output_.prepare(step, stream_.get());
    flight.masks = step.masks;
    if (!step.rows.empty()) run(step, step.masks.empty() ? variant : kDrawsLater, flight);
    if (step.masks.empty()) check(cudaEventRecord(flight.done.get(), stream_.get()));
  }

  void masks_ready() override {
    const Flight& flight = flights_[(submitted_ - 1) % kStepsInFlight];
    output_.upload_masks(flight.masks, stream_.get());
    output_.launch(flight.outputs, stream_.get());
    check(cudaEventRecord(flight.done.get(), stream_.get()));
  }

  StepResult wait() override {
    const Flight& flight = flights_[retired_++ % kStepsInFlight];
    check(cudaEventSynchronize(flight.done.get()));
    if (flight.profiled) profiler_->collect();
    StepResult result = output_.collect();
    result.logits = {flight.logits.get(), flight.logit_count};
    return result;
  }

  const float* distributions() const override { return output_.distributions(); }
  ExecutorCounters counters() const override { return traffic_.counters(experts_used()); }

  void begin_profile() override {
    constexpr int kMostKernelsPerOp = 16;
    settle();
    profiler_.emplace((program_.ops.size() + program_.groups.size() + 1) * kMostKernelsPerOp);
    bytes_before_profile_ = traffic_.bytes(experts_used());
  }

  std::vector<KernelProfile> end_profile() override {
    if (!profiler_) return {};
    settle();
    std::vector<KernelProfile> kernels = profiler_->kernels();
    Traffic::Bytes bytes = traffic_.bytes(experts_used());
    for (KernelProfile& kernel : kernels) {
      kernel.bytes = bytes[kernel.name] - bytes_before_profile_[kernel.name];
    }
    profiler_.reset();
    return kernels;
  }

 private:
  /// What belongs to one of the steps in flight.
  struct Flight {
    PinnedArray<std::byte> block;
    Event done = make_event();
    PinnedArray<float> logits;  ///< Made when a step first wants them.
    size_t logit_count = 0;
    bool profiled = false;
    std::span<const uint32_t> masks;
    int outputs = 0;
  };

  struct Replay {
    Graph graph;
    std::vector<const char*> kernel_names;
  };

  int64_t experts_used() const { return std::atomic_ref(experts_used_[0]).load(); }

  /// Brings the profile up to date with the steps in flight, and drops the graphs, which are
  /// captured either with the profile's notes or without.
  void settle() {
    check(cudaStreamSynchronize(stream_.get()));
    for (size_t step = retired_; step < submitted_; ++step) {
      if (std::exchange(flights_[step % kStepsInFlight].profiled, false)) profiler_->collect();
    }
    replays_.clear();
  }

  /// Null if the step is better launched kernel by kernel. A capture costs more than the launches,
  /// and while sequences begin or end, many shapes come only once.
  Replay* replay_for(const StepShape& shape, uint32_t variant) {
    if (!shape.repeats) return nullptr;
    if (replays_.size() == kMostGraphs) replays_.clear();
    const auto [entry, is_new] = replays_.try_emplace({shape, variant});
    return is_new && !profiler_ ? nullptr : &entry->second;
  }

  void run(const Step& step, uint32_t variant, Flight& flight) {
    const StepShape& shape = planner_.plan(step);
    flight.outputs = shape.outputs;
    traffic_.add_step(shape, planner_);
    const std::span<const std::byte> block = planner_.block();
    std::ranges::copy(block, flight.block.get());
    check(cudaMemcpyAsync(block_.get(), flight.block.get(), block.size(), cudaMemcpyHostToDevice,
                          stream_.get()));

    Queue queue{stream_.get(), profiler_ ? profiler_->stamps() : nullptr};
    const auto launch_all = [&] {
      run_forward(queue,
                  {program_, workspace_, cache_, block_.get(), cursors_.get(), experts_used_.get()},
                  shape);
      if (step.wants_logits) fetch_logits(step, flight);
      if (profiler_) run_marker(queue, kernel_names::kSampler);
      if (variant != kDrawsLater) output_.launch(shape.outputs, queue.stream);
      if (profiler_) run_marker(queue, "");
    };
    if (Replay* replay = step.wants_logits ? nullptr : replay_for(shape, variant)) {
      if (!replay->graph) *replay = {capture(queue.stream, launch_all), queue.names};
      check(cudaGraphLaunch(replay->graph.get(), queue.stream));
      queue.names = replay->kernel_names;
    } else {
      launch_all();
    }
    if (profiler_) profiler_->fetch(queue.names, queue.stream);
    flight.profiled = profiler_.has_value();
  }

  void fetch_logits(const Step& step, Flight& flight) {
    const size_t vocabulary = layout_.vocabulary;
    if (!flight.logits) {
      flight.logits = make_pinned_array<float>(layout_.max_step_outputs * vocabulary);
    }
    size_t outputs = 0;
    for (const Row& row : step.rows) outputs += row.output_count();
    flight.logit_count = outputs * vocabulary;
    const size_t row_bytes = vocabulary * sizeof(float);
    check(cudaMemcpy2DAsync(flight.logits.get(), row_bytes, workspace_.logits,
                            program_.head.rows() * sizeof(float), row_bytes, outputs,
                            cudaMemcpyDeviceToHost, stream_.get()));
  }

  const ExecutorOptions options_;
  Stream stream_ = make_stream();
  Program program_;
  Workspace workspace_;
  Layout layout_;
  KvCache cache_;
  StepPlanner planner_;
  DeviceArray<std::byte> block_;
  DeviceArray<Cursor> cursors_;
  OutputStage output_;

  std::array<Flight, kStepsInFlight> flights_;
  size_t submitted_ = 0;
  size_t retired_ = 0;
  std::map<std::pair<StepShape, uint32_t>, Replay> replays_;

  Traffic traffic_;
  PinnedArray<int64_t> experts_used_ = make_pinned_array<int64_t>(1);
  std::optional<Profiler> profiler_;
  Traffic::Bytes bytes_before_profile_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  return std::make_unique<CudaExecutor>(spec, MemoryPlan(spec, options));
}

}  // namespace treadle::cuda
