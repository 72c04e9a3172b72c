#include "backend/mlx/backend.h"

#include <mlx/memory.h>

#include "backend/cpu/meter.h"
#include "backend/cpu/output/output_stage.h"
#include "backend/cpu/step_copy.h"
#include "backend/mlx/forward.h"
#include "backend/mlx/memory_plan.h"
#include "base/error.h"
#include "base/integers.h"
#include "exec/layout.h"
#include "model/inspect.h"

namespace treadle::mlx {
namespace {

constexpr int kDefaultSequences = 32;
constexpr int kDefaultStepTokens = 512;

LoweredModel lower_if_it_fits(const ModelSpec& spec, Loader& loader, int64_t memory) {
  memory_after_weights(weight_bytes(spec), memory);  // MLX would fail with less to say.
  return lower(spec, loader);
}

/// What lives on MLX's thread. Its weights hold nothing until the loader reads them.
struct Resident {
  Resident(const ModelSpec& spec, const ExecutorOptions& options, int64_t memory = device_memory())
      : model(lower_if_it_fits(spec, loader, memory)),
        layout(plan_cache(spec, options, memory_after_weights(loader.bytes(), memory))),
        cache(spec, layout, options.kv_type) {}

  Loader loader;
  LoweredModel model;
  Layout layout;
  KvCache cache;
};

struct Release {
  void operator()(Resident* resident) const {
    on_mlx_thread([resident] {
      delete resident;
      mx::clear_cache();
    }).wait();
  }
};

/// A step's forward pass runs on MLX's thread, from the moment that the step before it has drawn
/// its tokens. The CPU back end's output stage then draws this step's, inside `wait`.
class MlxExecutor final : public Executor {
 public:
  MlxExecutor(const ModelSpec& spec, const ExecutorOptions& options)
      : pool_(options.threads),
        resident_(on_mlx_thread([&] {
                    auto resident = std::make_unique<Resident>(spec, options);
                    resident->loader.read(pool_);
                    return resident.release();
                  }).get()),
        cursors_(layout().slot_count),
        logits_(make_lazy_array<float>(size_t{1} * layout().max_step_outputs * stride())),
        output_(options, layout(), arrays(), pool_) {}

  ~MlxExecutor() override {
    if (running_.valid()) running_.wait();
  }

  std::string description() const override { return device_description(); }
  const Layout& layout() const override { return resident_->layout; }

  void submit(const Step& step) override {
    queue_.push(step);
    if (!running_.valid()) launch();
  }

  void masks_ready() override { queue_.back().copy_masks(); }

  StepResult wait() override {
    if (!running_.valid()) fail("no step is in flight");
    ExecutorCounters counted;
    meter_.run("forward pass", 0, [&] { counted = running_.get(); });
    meter_.counters.bytes_read += counted.bytes_read;
    meter_.counters.expert_blocks += counted.expert_blocks;
    meter_.counters.distinct_experts += counted.distinct_experts;

    const Step& step = queue_.pop().step();
    StepResult result;
    meter_.run("sampling", 0, [&] { result = output_.run(step); });
    if (!queue_.empty()) launch();
    return result;
  }

  const float* distributions() const override { return output_.distributions(); }
  ExecutorCounters counters() const override { return meter_.counters; }
  void begin_profile() override { meter_.begin_profile(); }
  std::vector<KernelProfile> end_profile() override { return meter_.end_profile(); }

 private:
  int stride() const { return round_up(layout().vocabulary, 16); }
  OutputInputs arrays() { return {logits_.get(), stride(), cursors_.data()}; }

  void launch() {
    cpu::StepCopy& next = queue_.front();
    next.advance(cursors_);
    running_ = on_mlx_thread([&resident = *resident_, &step = next.step(), out = arrays()] {
      return forward(resident.model, resident.cache, step, out);
    });
  }

  ThreadPool pool_;
  std::unique_ptr<Resident, Release> resident_;
  std::vector<Cursor> cursors_;
  LazyArray<float> logits_;
  cpu::OutputStage output_;
  cpu::Meter meter_;

  cpu::StepQueue queue_;
  std::future<ExecutorCounters> running_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  return std::make_unique<MlxExecutor>(
      spec, with_defaults(options, spec, kDefaultSequences, kDefaultStepTokens));
}

Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  const ExecutorOptions full = with_defaults(options, spec, kDefaultSequences, kDefaultStepTokens);
  return on_mlx_thread([&] { return Resident(spec, full).layout; }).get();
}

}  // namespace treadle::mlx
