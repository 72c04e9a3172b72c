#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/routing.h"
#include "backend/cpu/kv_cache.h"
#include "backend/cpu/lowering.h"
#include "backend/cpu/meter.h"

namespace treadle::cpu {

/// A step, as the forward pass sees it.
struct Batch {
  std::vector<KvRow> rows;
  std::vector<TokenId> tokens;
  std::vector<int> outputs;  ///< Indices of the tokens that need logits, ascending.
};

/// The forward pass and its activations, which are float32 throughout.
class Forward {
 public:
  /// All the references must outlive it.
  Forward(const LoweredModel& model, const KvCache& cache, const ExecutorOptions& options,
          ThreadPool& pool, Meter& meter);

  /// Stores the batch's state, and writes [outputs, model.head.width()] logits.
  void run(const Batch& batch, float* logits);

 private:
  void embed(const Batch& batch);
  void make_side_inputs(const LoweredSideInputs& side, std::span<const TokenId> tokens);
  void place(std::span<const KvRow> rows);
  /// Each row's last tokens, for which it has outputs, as a shorter row.
  void find_output_rows(const Batch& batch);
  void keep_only(std::span<const int> tokens);
  void run_blocks(int first, int end);
  void run_block(const LoweredAttention& block);
  void run_block(const LoweredDeltaNet& block);
  void run_block(const LoweredMlp& block);
  void run_block(const LoweredExperts& block);
  void run_block(const LoweredSide& block);

  KvStore own_store(const LoweredAttention& block) const;
  void finish_qkv(const LoweredAttention& block, const KvStore& own);
  void store_ring_tails(const LoweredAttention& block);
  int64_t attention_bytes(const LoweredAttention& block) const;

  void run_shared_expert(const LoweredShared& shared, const Gate& gate);
  void route(const LoweredExperts& block);

  /// Multiplies `inner_` by a block's last matrix, and joins the result to the residual stream.
  void project_and_join(std::string_view name, const PackedMatrix& matrix, const LoweredJoin& join);
  void join_token(size_t token, float* output, const LoweredJoin& join);

  void normalize(const Norm& norm);
  std::span<const float* const> rows_of(const float* array, size_t width, size_t count);
  void project(std::string_view name, const Matmul& matmul);
  void for_each_token(std::string_view name, const auto& body);

  struct Place {
    const KvRow* row;
    int position;
  };

  const LoweredModel& model_;
  const KvCache& cache_;
  ThreadPool& pool_;
  Meter& meter_;
  size_t width_;
  size_t side_width_;
  int blocks_that_write_ = 0;  ///< Up to the last that writes state.
  int blocks_that_read_ = 0;   ///< Up to the last that reads it.

  int tokens_ = 0;
  std::span<const KvRow> rows_;
  std::vector<Place> places_;  ///< Per token.
  std::vector<KvRow> output_rows_;
  bool rings_written_ = false;  ///< They hold the step's own keys and values.

  LazyArray<float> residual_, normed_;  ///< [tokens, width]
  LazyArray<float> projected_;          ///< Q, K and V; router logits; the experts' outputs.
  LazyArray<float> inner_;              ///< What a block's last matrix takes.
  LazyArray<float> aside_;              ///< A shared expert's output; a delta net's controls.
  LazyArray<float> side_inputs_;        ///< [tokens, side_width_]
  LazyArray<std::byte> step_kv_;        ///< A sliding layer's keys and values for this step.
  std::map<int, LazyArray<std::byte>> lent_kv_;  ///< The same, by state, where others borrow them.
  std::vector<LazyArray<float>> turns_;  ///< Per RoPE: [tokens, head_size] cosines and sines.
  std::vector<const float*> inputs_;
  std::vector<Route> routes_;
  std::vector<int> expert_ends_;
  MatmulWorkspace matmul_workspace_;
  AttentionWorkspace attention_workspace_;
};

}  // namespace treadle::cpu
