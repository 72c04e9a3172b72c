#include "backend/cpu/backend.h"

#include <fmt/format.h>

#include "backend/cpu/forward.h"
#include "backend/cpu/output/output_stage.h"
#include "backend/cpu/step_copy.h"
#include "exec/layout.h"
#include "model/inspect.h"

namespace treadle::cpu {
namespace {

constexpr int kPageSize = 16;
/// Attention reads the same place in eight pages at once. Without a gap, pages are often a multiple
/// of a large power of two apart, and those places share cache sets.
constexpr int kPageGap = 4096 + 256;
constexpr int kDefaultSequences = 64;
constexpr int kDefaultStepTokens = 512;

/// Refuses what cannot run here before any weight is read.
Layout plan(const ModelSpec& spec, const ExecutorOptions& options) {
  const int64_t left = memory_after_weights(weight_bytes(spec), available_memory());
  // The other half is for activations, and for the rest of the machine.
  return plan_layout(spec, options, {kPageSize, left / 2, state_bytes(spec), 0, kPageGap});
}

/// A step runs inside `wait`, on the caller's thread and the pool's. The host has no processor to
/// spare for planning beside it, and this way no result waits behind a later step.
class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const ModelSpec& spec, const ExecutorOptions& options)
      : layout_(plan(spec, options)),
        pool_(options.threads),
        model_(lower(spec, pool_)),
        cache_(spec, layout_, options.kv_type),
        forward_(model_, cache_, options, pool_, meter_),
        cursors_(layout_.slot_count),
        logits_(make_lazy_array<float>(size_t(layout_.max_step_outputs) * model_.head.width())),
        output_(options, layout_, {logits_.get(), model_.head.width(), cursors_.data()}, pool_) {}

  std::string description() const override {
    return fmt::format("CPU ({}, {} thread{})", simd_target(), pool_.size(),
                       pool_.size() == 1 ? "" : "s");
  }
  const Layout& layout() const override { return layout_; }

  void submit(const Step& step) override { queue_.push(step); }

  void masks_ready() override { queue_.back().copy_masks(); }

  StepResult wait() override {
    StepCopy& next = queue_.pop();
    next.advance(cursors_);
    const Step& step = next.step();
    for (const RingCopy& copy : step.ring_copies) cache_.copy_slot(copy);
    fill_batch(step);
    forward_.run(batch_, logits_.get());
    StepResult result;
    meter_.run("sampling", 0, [&] { result = output_.run(step); });
    return result;
  }

  const float* distributions() const override { return output_.distributions(); }
  ExecutorCounters counters() const override { return meter_.counters; }
  void begin_profile() override { meter_.begin_profile(); }
  std::vector<KernelProfile> end_profile() override { return meter_.end_profile(); }

 private:
  void fill_batch(const Step& step) {
    batch_.rows.clear();
    batch_.outputs.clear();
    int first = 0;
    for (const Row& row : step.rows) {
      batch_.rows.push_back(
          {row.start, row.count, first, row.write_from, row.slot, row.pages, row.drafts});
      first += row.count;
      for (int i = row.output_count(); i > 0; --i) batch_.outputs.push_back(first - i);
    }
    batch_.tokens = step.tokens;
  }

  Layout layout_;
  ThreadPool pool_;
  LoweredModel model_;
  KvCache cache_;
  Meter meter_;
  Forward forward_;
  std::vector<Cursor> cursors_;
  LazyArray<float> logits_;
  OutputStage output_;

  StepQueue queue_;
  Batch batch_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  return std::make_unique<CpuExecutor>(
      spec, with_defaults(options, spec, kDefaultSequences, kDefaultStepTokens));
}

Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  return plan(spec, with_defaults(options, spec, kDefaultSequences, kDefaultStepTokens));
}

}  // namespace treadle::cpu
