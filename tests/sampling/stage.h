#pragma once

#include <deque>
#include <map>
#include <optional>

#include "backend/cpu/output/output_stage.h"
#include "base/integers.h"
#include "base/thread_pool.h"
#include "sampling/device.h"
#include "sampling/reference.h"

#ifdef TREADLE_CUDA
#include "backend/cuda/output/output_stage.h"
#endif

namespace treadle {

/// A `StepResult` that owns its arrays, and the cursors after its step.
struct Outcome {
  std::vector<RowResult> rows;
  std::vector<TokenId> tokens;
  std::vector<float> logprobs;
  std::vector<TokenLogprob> top;
  std::vector<Cursor> cursors;

  std::vector<TokenId> tokens_of(int row) const {
    const auto first = tokens.begin() + rows[row].first_output;
    return {first, first + rows[row].count};
  }
};

/// Either back end's output stage, with given logits in place of a forward pass. On CUDA it runs in
/// graphs that have room for more outputs than most steps have.
class Stage {
 public:
  /// There are as many slots and distributions as `capacity`, the most outputs of a step.
  Stage(Device device, int vocabulary, int token_count, int capacity)
      : layout_{.vocabulary = vocabulary, .slot_count = capacity, .max_step_outputs = capacity},
        stride_(round_up(vocabulary + 1, 16)),
        logits_(device, capacity * stride_, kNan),
        cursors_(device, capacity, {}) {
    const ExecutorOptions options{.token_count = token_count, .distributions = capacity};
    const OutputInputs inputs{logits_.span().data(), stride_, cursors_.span().data()};
    if (device == Device::cpu) cpu_.emplace(options, layout_, inputs, pool_);
#ifdef TREADLE_CUDA
    if (device == Device::cuda) {
      stream_ = cuda::make_stream();
      gpu_.emplace(options, layout_, inputs);
    }
#endif
  }

  /// `logits` is [outputs, vocabulary], or empty to keep those of the last step. A row that
  /// continues starts at its cursor.
  void submit(const Step& step, const std::vector<float>& logits) {
    std::vector<float> padded;
    for (auto row = logits.begin(); row != logits.end(); row += layout_.vocabulary) {
      padded.insert(padded.end(), row, row + layout_.vocabulary);
      padded.insert(padded.end(), stride_ - layout_.vocabulary, kNan);
    }
    logits_.write(padded);
    std::vector<Cursor> cursors = cursors_.read();
    for (const Row& row : step.rows) {
      int& position = cursors[index_of(row.slot)].position;
      position = (row.continues ? position : row.start) + row.count;
    }
    cursors_.write(cursors);

    Outcome& outcome = in_flight_.emplace_back();
    if (cpu_) copy(cpu_->run(step), outcome);
#ifdef TREADLE_CUDA
    if (gpu_) {
      Graph& graph = graphs_[gpu_->prepare(step, stream_.get())];
      if (!step.masks.empty()) gpu_->upload_masks(step.masks, stream_.get());
      if (!graph) {
        graph =
            capture(stream_.get(), [&] { gpu_->launch(layout_.max_step_outputs, stream_.get()); });
      }
      cuda::check(cudaGraphLaunch(graph.get(), stream_.get()));
    }
#endif
    outcome.cursors = cursors_.read();
  }

  Outcome wait() {
    Outcome outcome = std::move(in_flight_.front());
    in_flight_.pop_front();
#ifdef TREADLE_CUDA
    if (gpu_) copy(gpu_->collect(), outcome);
#endif
    return outcome;
  }

  Outcome run(const Step& step, const std::vector<float>& logits) {
    submit(step, logits);
    return wait();
  }

  const float* distributions() const {
#ifdef TREADLE_CUDA
    if (gpu_) return gpu_->distributions();
#endif
    return cpu_->distributions();
  }

 private:
  static void copy(const StepResult& result, Outcome& outcome) {
    outcome.rows.assign(result.rows.begin(), result.rows.end());
    outcome.tokens.assign(result.tokens.begin(), result.tokens.end());
    outcome.logprobs.assign(result.logprobs.begin(), result.logprobs.end());
    outcome.top.assign(result.top.begin(), result.top.end());
  }

  Layout layout_;
  int stride_;
  Buffer<float> logits_;
  Buffer<Cursor> cursors_;
  std::deque<Outcome> in_flight_;
  ThreadPool pool_{2};
  std::optional<cpu::OutputStage> cpu_;
#ifdef TREADLE_CUDA
  cuda::Stream stream_;
  std::optional<cuda::OutputStage> gpu_;
  std::map<uint32_t, Graph> graphs_;
#endif
};

}  // namespace treadle
