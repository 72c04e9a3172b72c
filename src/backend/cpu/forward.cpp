#include "backend/cpu/forward.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/kernels/vector_ops.h"

namespace treadle::cpu {
namespace {

/// What one token needs of each array that blocks share.
struct Needs {
  size_t projected = 0;
  size_t inner = 0;
  size_t step_kv = 0;
  size_t aside = 0;
};

Needs needs_of(const LoweredAttention& block) {
  return {size_t(block.qkv.width()), size_t(block.output.depth),
          2 * sizeof(Bf16) * block.kv_heads * block.head_size};
}
Needs needs_of(const LoweredDeltaNet& block) {
  return {size_t(block.inputs.width()), size_t(block.output.depth), 0,
          size_t(block.controls.width())};
}
Needs needs_of(const LoweredMlp& block) { return {.inner = size_t(block.down.depth)}; }
Needs needs_of(const LoweredExperts& block) {
  const PackedMatrix& down = block.stack.down;
  return {size_t(std::max(block.router.width(), block.active * down.width())),
          size_t(std::max(block.active * down.depth, block.shared ? block.shared->down.depth : 0)),
          0, size_t(block.shared ? down.width() : 0)};
}
Needs needs_of(const LoweredSide& block) { return {.inner = size_t(block.down.depth)}; }

void normalize_heads(const Norm& norm, float* x, int heads) {
  const int size = static_cast<int>(norm.weight.size());
  for (; heads > 0; --heads, x += size) rms_norm(x, norm.weight.data(), norm.epsilon, x, size);
}

void fill_turn(const Rope& rope, int position, float* turn) {
  const size_t half = rope.frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * rope.frequencies[i];
    turn[i] = std::cos(angle) * rope.scale;
    turn[half + i] = std::sin(angle) * rope.scale;
  }
}

int64_t matrices_used(const Matmul& matmul) {
  if (matmul.group_ends.empty()) return 1;
  int used = 0, start = 0;
  for (const int end : matmul.group_ends) used += end > std::exchange(start, end);
  return used;
}

}  // namespace

Forward::Forward(const LoweredModel& model, const KvCache& cache, const ExecutorOptions& options,
                 ThreadPool& pool, Meter& meter)
    : model_(model),
      cache_(cache),
      pool_(pool),
      meter_(meter),
      width_(model.width),
      side_width_(model.side_inputs ? model.side_inputs->table.depth : 0) {
  matmul_workspace_.precise = options.precise_activations;
  if (options.precise_activations) matmul_workspace_.bf16_kernel = nullptr;
  const size_t max_tokens = options.max_step_tokens;
  Needs most{.projected = side_width_};
  for (int index = 0; index < std::ssize(model.blocks); ++index) {
    const LoweredBlock& block = model.blocks[index];
    const Needs needs = std::visit([](const auto& typed) { return needs_of(typed); }, block);
    most = {std::max(most.projected, needs.projected), std::max(most.inner, needs.inner),
            std::max(most.step_kv, needs.step_kv), std::max(most.aside, needs.aside)};

    const auto* const attention = std::get_if<LoweredAttention>(&block);
    if (attention == nullptr && !std::holds_alternative<LoweredDeltaNet>(block)) continue;
    blocks_that_read_ = index + 1;
    if (attention == nullptr || !attention->borrows) blocks_that_write_ = index + 1;
    if (attention != nullptr && attention->lends && attention->window > 0) {
      lent_kv_[attention->state] = make_lazy_array<std::byte>(max_tokens * needs.step_kv);
    }
  }
  residual_ = make_lazy_array<float>(max_tokens * width_);
  normed_ = make_lazy_array<float>(max_tokens * width_);
  projected_ = make_lazy_array<float>(max_tokens * most.projected);
  inner_ = make_lazy_array<float>(max_tokens * most.inner);
  aside_ = make_lazy_array<float>(max_tokens * most.aside);
  side_inputs_ = make_lazy_array<float>(max_tokens * side_width_);
  step_kv_ = make_lazy_array<std::byte>(max_tokens * most.step_kv);
  for (const Rope& rope : model.ropes) {
    turns_.push_back(make_lazy_array<float>(2 * rope.frequencies.size() * max_tokens));
  }
}

void Forward::for_each_token(std::string_view name, const auto& body) {
  meter_.run(name, 0, [&] { pool_.for_each(tokens_, body); });
}

std::span<const float* const> Forward::rows_of(const float* array, size_t width, size_t count) {
  inputs_.resize(count);
  for (size_t row = 0; row < count; ++row) inputs_[row] = array + row * width;
  return inputs_;
}

void Forward::project(std::string_view name, const Matmul& matmul) {
  meter_.run(name, matrices_used(matmul) * static_cast<int64_t>(matmul.weights->matrix_bytes()),
             [&] { multiply(matmul, matmul_workspace_, pool_); });
}

void Forward::normalize(const Norm& norm) {
  for_each_token("norm", [&](size_t token) {
    rms_norm(&residual_[token * width_], norm.weight.data(), norm.epsilon, &normed_[token * width_],
             model_.width);
  });
}

void Forward::join_token(size_t token, float* output, const LoweredJoin& join) {
  float* const stream = &residual_[token * width_];
  if (join.norm) normalize_heads(*join.norm, output, 1);
  add_scaled(output, 1, stream, model_.width);
  if (join.scale != 1) scale(stream, join.scale, model_.width);
}

void Forward::project_and_join(std::string_view name, const PackedMatrix& matrix,
                               const LoweredJoin& join) {
  const auto inputs = rows_of(inner_.get(), matrix.depth, tokens_);
  if (!join.norm) return project(name, {&matrix, inputs, {}, residual_.get(), Epilogue::add});
  project(name, {&matrix, inputs, {}, normed_.get()});
  for_each_token("join", [&](size_t token) { join_token(token, &normed_[token * width_], join); });
}

void Forward::run(const Batch& batch, float* logits) {
  if (batch.tokens.empty()) return;
  // After the last block that writes state, a token matters only to its own logits. But a ring can
  // serve only a row's last few tokens, so a step that scores more takes all through the borrowers.
  find_output_rows(batch);
  const bool scores = std::ranges::any_of(
      output_rows_, [](const KvRow& row) { return row.count > kMaxDrafts + 1; });
  const int common = scores ? blocks_that_read_ : blocks_that_write_;

  rings_written_ = false;
  embed(batch);
  run_blocks(0, common);
  for (const LoweredBlock& block : model_.blocks) {
    const auto* const attention = std::get_if<LoweredAttention>(&block);
    if (attention != nullptr && attention->lends) store_ring_tails(*attention);
  }
  rings_written_ = true;

  if (batch.outputs.empty()) return;
  keep_only(batch.outputs);
  run_blocks(common, static_cast<int>(model_.blocks.size()));
  normalize(model_.final_norm);
  project("head", {&model_.head, rows_of(normed_.get(), width_, tokens_), {}, logits});
  if (model_.logit_cap == 0) return;
  for_each_token("logit cap", [&](size_t token) {
    soft_cap(logits + token * model_.head.width(), model_.logit_cap, model_.head.width());
  });
}

void Forward::run_blocks(int first, int end) {
  for (int index = first; index < end; ++index) {
    std::visit([this](const auto& typed) { run_block(typed); }, model_.blocks[index]);
  }
}

void Forward::place(std::span<const KvRow> rows) {
  rows_ = rows;
  places_.clear();
  for (const KvRow& row : rows_) {
    for (int i = 0; i < row.count; ++i) places_.push_back({&row, row.start + i});
  }
  tokens_ = static_cast<int>(places_.size());
}

void Forward::embed(const Batch& batch) {
  place(batch.rows);
  for_each_token("embed", [&](size_t token) {
    unpack_row(model_.embedding, batch.tokens[token], &residual_[token * width_]);
    scale(&residual_[token * width_], model_.embedding_scale, model_.width);
    for (size_t i = 0; i < turns_.size(); ++i) {
      const Rope& rope = model_.ropes[i];
      fill_turn(rope, places_[token].position, &turns_[i][token * 2 * rope.frequencies.size()]);
    }
  });
  if (model_.side_inputs) make_side_inputs(*model_.side_inputs, batch.tokens);
}

void Forward::make_side_inputs(const LoweredSideInputs& side, std::span<const TokenId> tokens) {
  project("side inputs",
          {&side.projection, rows_of(residual_.get(), width_, tokens_), {}, side_inputs_.get()});
  for_each_token("side table", [&](size_t token) {
    float* const inputs = &side_inputs_[token * side_width_];
    float* const stored = &projected_[token * side_width_];
    normalize_heads(side.norm, inputs, static_cast<int>(side_width_ / side.norm.weight.size()));
    unpack_row(side.table, tokens[token], stored);
    add_scaled(stored, side.table_scale, inputs, side.table.depth);
  });
}

void Forward::find_output_rows(const Batch& batch) {
  output_rows_.clear();
  int first = 0;
  for (KvRow row : batch.rows) {
    const auto end = std::ranges::lower_bound(batch.outputs, row.first_token + row.count);
    const int count = static_cast<int>(end - batch.outputs.begin()) - first;
    if (count == 0) continue;
    row.start += row.count - count;
    row.count = count;
    row.first_token = std::exchange(first, first + count);
    output_rows_.push_back(row);
  }
}

void Forward::keep_only(std::span<const int> tokens) {
  place(output_rows_);
  const auto keep = [&](float* array, size_t width) {
    for (int kept = 0; kept < tokens_; ++kept) {
      if (tokens[kept] != kept)
        std::copy_n(array + tokens[kept] * width, width, array + kept * width);
    }
  };
  keep(residual_.get(), width_);
  keep(side_inputs_.get(), side_width_);
  for (size_t i = 0; i < turns_.size(); ++i) {
    keep(turns_[i].get(), 2 * model_.ropes[i].frequencies.size());
  }
}

/// Where the keys and values of the step's tokens are. They go to a ring only after its readers,
/// since a chunk could overwrite the part of it that its own first tokens see.
KvStore Forward::own_store(const LoweredAttention& block) const {
  const KvStore& store = cache_.store(block.state);
  if (block.window == 0 || rings_written_) return store;
  std::byte* const memory =
      block.lends || block.borrows ? lent_kv_.at(block.state).get() : step_kv_.get();
  const size_t head_bytes = store.position_stride;
  return {.kind = KvStore::Kind::step,
          .keys = memory,
          .values = memory + head_bytes,
          .position_stride = 2 * head_bytes,
          .head_stride = 2 * head_bytes * tokens_};
}

void Forward::run_block(const LoweredAttention& block) {
  normalize(block.norm);
  project("qkv", {&block.qkv, rows_of(normed_.get(), width_, tokens_), {}, projected_.get()});
  const KvStore own = own_store(block);
  finish_qkv(block, own);
  meter_.run("attention", attention_bytes(block), [&] {
    attend({.rows = rows_,
            .queries = projected_.get(),
            .query_stride = static_cast<size_t>(block.qkv.width()),
            .output = inner_.get(),
            .kv_type = cache_.type(),
            .earlier = cache_.store(block.state),
            .own = own,
            .heads = block.heads,
            .kv_heads = block.kv_heads,
            .head_size = block.head_size,
            .scale = block.scale,
            .window = block.window,
            .sinks = block.sinks.empty() ? nullptr : block.sinks.data(),
            .bf16_kernel = matmul_workspace_.bf16_kernel},
           attention_workspace_, pool_);
  });
  if (!block.lends && !block.borrows) store_ring_tails(block);
  if (block.gated) {
    const int inner = block.output.depth;
    for_each_token("attention gate", [&](size_t token) {
      const float* const gates = &projected_[(token + 1) * block.qkv.width() - inner];
      multiply_by_sigmoid(&inner_[token * inner], gates, inner);
    });
  }
  project_and_join("attention output", block.output, block.join);
}

void Forward::finish_qkv(const LoweredAttention& block, const KvStore& own) {
  const int size = block.head_size;
  for_each_token("rope and cache write", [&](size_t token) {
    float* const queries = &projected_[token * block.qkv.width()];
    const float* const turn = &turns_[block.rope][token * size];
    if (block.query_norm) normalize_heads(*block.query_norm, queries, block.heads);
    rotate_heads(queries, block.heads, size, turn);
    if (block.borrows) return;

    float* const keys = queries + block.heads * size;
    float* const values = keys + block.kv_heads * size;
    if (block.key_norm) normalize_heads(*block.key_norm, keys, block.kv_heads);
    if (block.value_norm) normalize_heads(*block.value_norm, values, block.kv_heads);
    rotate_heads(keys, block.kv_heads, size, turn);

    const auto [row, position] = places_[token];
    if (own.kind == KvStore::Kind::pages && position < row->write_from) return;
    for (int head = 0; head < block.kv_heads; ++head) {
      const size_t offset = own.offset(*row, position, head);
      encode_kv(keys + head * size, size, cache_.type(), own.keys + offset);
      encode_kv(values + head * size, size, cache_.type(), own.values + offset);
    }
  });
}

void Forward::store_ring_tails(const LoweredAttention& block) {
  if (block.window == 0) return;
  const KvStore own = own_store(block);
  const KvStore& rings = cache_.store(block.state);
  for_each_token("ring write", [&](size_t token) {
    const auto [row, position] = places_[token];
    if (position < row->start + row->count - rings.page_size) return;
    for (int head = 0; head < block.kv_heads; ++head) {
      const size_t from = own.offset(*row, position, head), to = rings.offset(*row, position, head);
      std::copy_n(own.keys + from, rings.position_stride, rings.keys + to);
      std::copy_n(own.values + from, rings.position_stride, rings.values + to);
    }
  });
}

int64_t Forward::attention_bytes(const LoweredAttention& block) const {
  int64_t positions = 0;
  for (const KvRow& row : rows_) {
    positions += row.count + (block.window > 0 ? std::min(row.start, block.window - 1) : row.start);
  }
  return positions * 2 * block.kv_heads * block.head_size * element_bytes(cache_.type());
}

void Forward::run_block(const LoweredDeltaNet& block) {
  normalize(block.norm);
  const auto inputs = rows_of(normed_.get(), width_, tokens_);
  project("delta-net inputs", {&block.inputs, inputs, {}, projected_.get()});
  project("delta-net controls", {&block.controls, inputs, {}, aside_.get()});
  const size_t bytes = 2 * rows_.size() * block.shape.state_floats() * sizeof(float);
  meter_.run("delta net", static_cast<int64_t>(bytes), [&] {
    run_delta_net({.shape = block.shape,
                   .rows = rows_,
                   .inputs = projected_.get(),
                   .input_stride = static_cast<size_t>(block.inputs.width()),
                   .controls = aside_.get(),
                   .control_stride = static_cast<size_t>(block.controls.width()),
                   .output = inner_.get(),
                   .states = cache_.recurrent(block.state),
                   .slot_stride = cache_.state_stride(),
                   .convolution = block.convolution.data(),
                   .decay_rates = block.decay_rates.data(),
                   .decay_bias = block.decay_bias.data(),
                   .norm_weight = block.head_norm.weight.data(),
                   .norm_epsilon = block.head_norm.epsilon},
                  pool_);
  });
  project_and_join("delta-net output", block.output, {});
}

void Forward::run_block(const LoweredMlp& block) {
  normalize(block.norm);
  project("gate and up", {&block.gate_up,
                          rows_of(normed_.get(), width_, tokens_),
                          {},
                          inner_.get(),
                          Epilogue::gate,
                          block.gate});
  project_and_join("down", block.down, block.join);
}

void Forward::run_block(const LoweredSide& block) {
  const int size = block.down.depth;
  project("side gate", {&block.input, rows_of(residual_.get(), width_, tokens_), {}, inner_.get()});
  for_each_token("side activation", [&](size_t token) {
    float* const gates = &inner_[token * size];
    const float* const side = &side_inputs_[token * side_width_ + block.index * size];
    apply_gate(gates, side, block.gate, gates, size);
  });
  project_and_join("side down", block.down, block.join);
}

/// From `normed_` to `aside_`.
void Forward::run_shared_expert(const LoweredShared& shared, const Gate& gate) {
  const auto inputs = rows_of(normed_.get(), width_, tokens_);
  if (shared.weight)
    project("shared expert weight", {&*shared.weight, inputs, {}, projected_.get()});
  project("shared expert gate and up",
          {&shared.gate_up, inputs, {}, inner_.get(), Epilogue::gate, gate});
  project("shared expert down",
          {&shared.down, rows_of(inner_.get(), shared.down.depth, tokens_), {}, aside_.get()});
  for_each_token("shared expert output", [&](size_t token) {
    float* const output = &aside_[token * width_];
    if (shared.output_norm) normalize_heads(*shared.output_norm, output, 1);
    if (!shared.weight) return;
    scale(output, 1 / (1 + std::exp(-projected_[token * shared.weight->width()])), model_.width);
  });
}

/// From `normed_` to `routes_` and `expert_ends_`.
void Forward::route(const LoweredExperts& block) {
  const size_t active = block.active;
  const int experts = block.stack.down.count;
  project("router", {&block.router, rows_of(normed_.get(), width_, tokens_), {}, projected_.get()});
  routes_.resize(tokens_ * active);
  for_each_token("routing", [&](size_t token) {
    const std::span routes(&routes_[token * active], active);
    choose_experts(std::span(&projected_[token * block.router.width()], experts), routes);
    if (block.expert_scales.empty()) return;
    for (Route& each : routes) each.weight *= block.expert_scales[each.expert];
  });
  group_by_expert(routes_, experts, expert_ends_);
}

void Forward::run_block(const LoweredExperts& block) {
  const auto& [norm, gate_up, down, gate, join] = block.stack;
  const size_t active = block.active;
  const Norm* applied = nullptr;
  const auto take_input = [&](const std::optional<Norm>& own) {
    const Norm* const wanted = own ? &*own : &block.stack.norm;
    if (std::exchange(applied, wanted) != wanted) normalize(*wanted);
  };
  if (block.shared) {
    take_input(block.shared->norm);
    run_shared_expert(*block.shared, gate);
  }
  take_input(block.router_norm);
  route(block);

  take_input({});
  inputs_.resize(routes_.size());
  for (size_t i = 0; i < routes_.size(); ++i)
    inputs_[routes_[i].place] = &normed_[i / active * width_];
  const Matmul first{&gate_up, inputs_, expert_ends_, inner_.get(), Epilogue::gate, gate};
  project("experts gate and up", first);
  project("experts down", {&down, rows_of(inner_.get(), down.depth, routes_.size()), expert_ends_,
                           projected_.get()});
  for_each_token("experts combine", [&](size_t token) {
    float* const sum = &normed_[token * width_];
    std::fill_n(sum, width_, 0);
    for (const Route& each : std::span(&routes_[token * active], active)) {
      add_scaled(&projected_[each.place * width_], each.weight, sum, model_.width);
    }
    if (block.routed_norm) normalize_heads(*block.routed_norm, sum, 1);
    if (block.shared) add_scaled(&aside_[token * width_], 1, sum, model_.width);
    join_token(token, sum, block.stack.join);
  });
  ++meter_.counters.expert_blocks;
  meter_.counters.distinct_experts += matrices_used(first);
}

}  // namespace treadle::cpu
