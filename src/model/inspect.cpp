#include "model/inspect.h"

#include <fmt/ranges.h>

#include <tuple>

#include "base/error.h"

namespace treadle {
namespace {

constexpr int kWidthMultiple = 32;
constexpr int kMaxTaps = 8;

/// Checks each part against the sizes that its place implies, and adds up its bytes.
class Inspector {
 public:
  explicit Inspector(const ModelSpec& spec) : width_(spec.width), side_(spec.side_inputs) {
    if (spec.vocabulary() < 1 || spec.max_positions < 1) {
      fail("expected a vocabulary and a context, found {} tokens and {} positions",
           spec.vocabulary(), spec.max_positions);
    }
    matrix(spec.embedding, 1, spec.vocabulary(), width_);
    if (side_) {
      matrix(side_->table, 1, spec.vocabulary(), side_->count * side_->size);
      matrix(side_->projection, 1, side_->count * side_->size, width_);
      norm(side_->norm, side_->size);
    }
    for (const Block& each : spec.blocks) {
      std::visit([this](const auto& typed) { block(typed); }, each);
      ++index_;
    }
    norm(spec.final_norm, width_);
    if (!spec.tied()) matrix(spec.head, 1, spec.vocabulary(), width_);
  }

  int64_t bytes() const { return bytes_; }

 private:
  void tensor(const Tensor& tensor, int64_t elements) {
    if (!tensor.data) fail("tensor {} has no data", tensor.name);
    if (tensor.dtype == DType::u8) fail("tensor {}: expected floating-point values", tensor.name);
    if (static_cast<int64_t>(tensor.element_count()) != elements) {
      fail("tensor {}: expected {} elements, found shape {}", tensor.name, elements, tensor.shape);
    }
    bytes_ += static_cast<int64_t>(tensor.byte_count());
  }

  void norm(const RmsNorm& norm, int size) { tensor(norm.weight, size); }
  void norm(const std::optional<RmsNorm>& optional, int size) {
    if (optional) norm(*optional, size);
  }

  void join(const Join& join) {
    if (join.scale != 1 && !join.norm) fail("block {}: a scaled stream needs a norm", index_);
    norm(join.norm, width_);
  }

  void mlp(const auto& mlp) {
    const int inner = mlp.down.weight.columns;
    norm(mlp.norm, width_);
    linear(mlp.gate, inner, width_);
    linear(mlp.up, inner, width_);
    linear(mlp.down, width_, inner);
  }

  void matrix(const Matrix& matrix, int count, int rows, int columns) {
    const std::string& name = matrix.values.name;
    if (matrix.count != count || matrix.rows != rows || matrix.columns != columns) {
      fail("matrix {}: expected {} of {} x {}, found {} of {} x {}", name, count, rows, columns,
           matrix.count, matrix.rows, matrix.columns);
    }
    if (columns < 1 || columns % kWidthMultiple != 0) {
      fail("matrix {}: expected a width that is a multiple of {}, found {}", name, kWidthMultiple,
           columns);
    }
    validate(matrix);
    bytes_ += packed_bytes(matrix);
  }

  void linear(const Linear& linear, int rows, int columns, int count = 1) {
    matrix(linear.weight, count, rows, columns);
    if (linear.bias) tensor(*linear.bias, int64_t{count} * rows);
  }

  void block(const AttentionBlock& block) {
    const int size = block.head_size;
    if (size != 64 && size != 128 && size != 256 && size != 512) {
      fail("block {}: expected a head size of 64, 128, 256 or 512, found {}", index_, size);
    }
    if (block.kv_heads < 1 || block.heads % block.kv_heads != 0) {
      fail("block {}: {} query heads cannot share {} KV heads equally", index_, block.heads,
           block.kv_heads);
    }
    if (std::ssize(block.rope.frequencies) != size / 2) {
      fail("block {}: expected {} RoPE frequencies, found {}", index_, size / 2,
           block.rope.frequencies.size());
    }
    if (block.window < 0) fail("block {}: the window is negative: {}", index_, block.window);
    norm(block.norm, width_);
    linear(block.query, block.heads * size, width_);
    linear(block.output, width_, block.heads * size);
    if (block.output_gate) linear(*block.output_gate, block.heads * size, width_);
    if (block.sinks) tensor(*block.sinks, block.heads);
    if (block.qk_norm) norm(block.qk_norm->query, size);
    join(block.join);
    if (block.borrows_state) return borrower(block);

    next_state(block.state, std::ssize(writers_));
    writers_.push_back(&block);
    linear(block.key, block.kv_heads * size, width_);
    linear(block.value, block.kv_heads * size, width_);
    if (block.qk_norm) norm(block.qk_norm->key, size);
    norm(block.value_norm, size);
  }

  void borrower(const AttentionBlock& block) const {
    const auto shape = [](const AttentionBlock& of) {
      return std::tie(of.heads, of.kv_heads, of.head_size, of.window, of.rope);
    };
    if (block.state < 0 || block.state >= std::ssize(writers_) ||
        shape(block) != shape(*writers_[block.state])) {
      fail("block {}: no earlier block of its shape writes state {}", index_, block.state);
    }
  }

  void next_state(int state, int64_t expected) const {
    if (state != expected) fail("block {}: expected state {}, found {}", index_, expected, state);
  }

  void block(const DeltaNetBlock& block) {
    for (const int size : {block.key_size, block.value_size}) {
      if (size != 64 && size != 128) {
        fail("block {}: expected a delta-net head size of 64 or 128, found {}", index_, size);
      }
    }
    if (block.key_heads < 1 || block.value_heads % block.key_heads != 0) {
      fail("block {}: {} value heads cannot share {} key heads equally", index_, block.value_heads,
           block.key_heads);
    }
    if (block.taps < 2 || block.taps > kMaxTaps) {
      fail("block {}: expected a convolution of 2 to {} taps, found {}", index_, kMaxTaps,
           block.taps);
    }
    next_state(block.state, delta_nets_++);
    const int inner = block.value_heads * block.value_size;
    norm(block.norm, width_);
    linear(block.query_key_value, block.channels(), width_);
    linear(block.output_gate, inner, width_);
    linear(block.decay, block.value_heads, width_);
    linear(block.strength, block.value_heads, width_);
    linear(block.output, width_, inner);
    tensor(block.convolution, int64_t{block.channels()} * block.taps);
    tensor(block.decay_rates, block.value_heads);
    tensor(block.decay_bias, block.value_heads);
    norm(block.head_norm, block.value_size);
  }

  void block(const MlpBlock& block) {
    mlp(block);
    join(block.join);
  }

  void block(const SideBlock& block) {
    if (!side_ || block.index < 0 || block.index >= side_->count) {
      fail("block {}: the model has no side input {}", index_, block.index);
    }
    linear(block.gate, side_->size, width_);
    linear(block.down, width_, side_->size);
    join(block.join);
  }

  void block(const ExpertsBlock& block) {
    const int experts = block.router.weight.rows;
    const int inner = block.down.weight.columns;
    if (block.active < 1 || block.active > experts) {
      fail("block {}: expected 1 to {} active experts, found {}", index_, experts, block.active);
    }
    norm(block.norm, width_);
    linear(block.router, experts, width_);
    linear(block.gate_up, 2 * inner, width_, experts);
    linear(block.down, width_, inner, experts);
    norm(block.router_norm, width_);
    if (block.expert_scales) tensor(*block.expert_scales, experts);
    norm(block.routed_norm, width_);
    join(block.join);
    if (!block.shared) return;

    const SharedExpert& shared = *block.shared;
    if (shared.weight && shared.output_norm) {
      fail("block {}: a shared expert has a weight or an output norm, not both", index_);
    }
    mlp(shared);
    if (shared.weight) linear(*shared.weight, 1, width_);
    norm(shared.output_norm, width_);
  }

  int width_;
  const std::optional<SideInputs>& side_;
  int index_ = 0;
  std::vector<const AttentionBlock*> writers_;  ///< By state.
  int delta_nets_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

void validate(const ModelSpec& spec) { const Inspector inspector(spec); }

int64_t weight_bytes(const ModelSpec& spec) { return Inspector(spec).bytes(); }

}  // namespace treadle
