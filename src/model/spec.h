#pragma once

#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "format/tensor.h"
#include "model/matrix.h"

namespace treadle {

struct Linear {
  Matrix weight;
  std::optional<Tensor> bias;  ///< [count, rows]
};

/// x * weight / sqrt(mean(x^2) + epsilon)
struct RmsNorm {
  Tensor weight;
  float epsilon = 0;
};

/// Turns dimensions i and i + head_size / 2 of each head by the angle position * frequencies[i],
/// a float32 product, and multiplies them by `scale`. A pair that does not turn has frequency 0.
struct Rope {
  std::vector<float> frequencies;
  float scale = 1;

  bool operator==(const Rope&) const = default;
};

/// g * sigmoid(g * (alpha + cubic * g^2)) * (u + up_offset), where g = min(gate, clamp) and u is
/// `up` limited to [-clamp, clamp]. The defaults give SwiGLU.
struct GatedActivation {
  float alpha = 1;
  float clamp = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  float cubic = 0;
};

/// GELU's tanh approximation, since (1 + tanh(x)) / 2 = sigmoid(2x).
inline constexpr GatedActivation kGatedGelu{.alpha = 1.5957691F, .cubic = 0.071354816F};

/// How a block's output joins the residual stream: stream = (stream + norm(output)) * scale.
struct Join {
  std::optional<RmsNorm> norm;
  float scale = 1;  ///< Other than 1 only with `norm`.
};

/// Normalises each query and key head, before RoPE.
struct QkNorm {
  RmsNorm query;
  RmsNorm key;
};

struct AttentionBlock {
  RmsNorm norm;
  Linear query, key, value, output;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;              ///< Multiplies query . key.
  int window = 0;               ///< Position q sees k if q - window < k <= q. 0 is unlimited.
  std::optional<Tensor> sinks;  ///< [heads]: a logit that only adds to the softmax denominator.
  std::optional<QkNorm> qk_norm;
  Rope rope;
  int state = 0;  ///< Names keys and values. The blocks that write them count 0, 1, 2...
  /// Reads the `state` that an earlier block wrote, this step's tokens included, and writes none.
  /// `key`, `value` and `qk_norm->key` are then empty. Heads, window and RoPE equal the writer's.
  bool borrows_state = false;
  std::optional<RmsNorm> value_norm;  ///< Of each value head, before it is stored.
  /// Shaped like `query`, with the same input. Its sigmoid multiplies the input of `output`.
  std::optional<Linear> output_gate;
  Join join;
};

/// Linear attention by the gated delta rule. With x = norm(stream), for each token:
///
///   q, k, v = silu(convolution of query_key_value(x) over this token and the taps - 1 before it)
///   q = unit(q) / sqrt(key_size) and k = unit(k), by head; unit(y) = y / sqrt(y . y + 1e-6)
///
/// Value head h uses query and key head h / (value_heads / key_heads), and a float32 matrix S of
/// [key_size, value_size]:
///
///   S = S * exp(-decay_rates[h] * softplus(decay(x)[h] + decay_bias[h]))
///   S = S + k (sigmoid(strength(x)[h]) * (v - S^T k))^T
///   y = head_norm(S^T q) * silu(output_gate(x)[h])
///
/// The block adds output(y) to the stream. Its state is each S and the convolution's last taps - 1
/// inputs, all zero before position 0. Its matrices have no biases, and may differ in encoding.
struct DeltaNetBlock {
  RmsNorm norm;
  Linear query_key_value;  ///< `channels()` rows: the query heads, the key heads, the value heads.
  Linear output_gate;      ///< [value_heads * value_size, width]
  Linear decay, strength;  ///< [value_heads, width]
  Linear output;
  Tensor convolution;              ///< [channels, taps]. The last tap takes this token.
  Tensor decay_rates, decay_bias;  ///< [value_heads]
  RmsNorm head_norm;               ///< [value_size]
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int taps = 0;
  int state = 0;  ///< Names its state: 0, 1, 2... among the delta-net blocks.

  int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
};

struct MlpBlock {
  RmsNorm norm;
  Linear gate, up, down;
  GatedActivation activation;
  Join join;
};

/// An MLP that every token takes beside its routed experts, with their activation.
struct SharedExpert {
  Linear gate, up, down;
  std::optional<RmsNorm> norm;   ///< Makes its input from the stream, in place of the block's norm.
  std::optional<Linear> weight;  ///< [1, width] of its input. The sigmoid scales its output.
  std::optional<RmsNorm> output_norm;  ///< Not with `weight`.
};

/// Each token goes to the `active` experts with the largest router logits (ties to the lower
/// index), weighted by a softmax over those logits. The block's output is their weighted sum plus
/// the shared expert's output.
struct ExpertsBlock {
  RmsNorm norm;
  Linear router;
  int active = 0;
  Linear gate_up;  ///< A stack. Even rows are the gate and odd rows are `up`.
  Linear down;     ///< A stack.
  GatedActivation activation;
  std::optional<RmsNorm> router_norm;   ///< Makes the router's input, in place of `norm`.
  std::optional<Tensor> expert_scales;  ///< [experts]: multiply the weights after the softmax.
  std::optional<RmsNorm> routed_norm;   ///< Of the weighted sum, before the shared expert is added.
  std::optional<SharedExpert> shared;
  Join join;
};

/// `count` vectors of `size` values for each token, made once from its id and from e, the stream
/// before the first block: norm(projection(e)) + table_scale * table[token]. The norm takes each
/// vector on its own.
struct SideInputs {
  int count = 0;
  int size = 0;
  Matrix table;  ///< [vocabulary, count * size]
  float table_scale = 1;
  Matrix projection;  ///< [count * size, width]
  RmsNorm norm;       ///< [size]
};

/// down(activation(gate(stream), side input `index`)): the side input takes the place of `up`.
/// The stream is not normalised first.
struct SideBlock {
  Linear gate;  ///< [size, width]
  Linear down;
  GatedActivation activation;
  int index = 0;
  Join join;
};

/// Each block adds its output to the residual stream.
using Block = std::variant<AttentionBlock, MlpBlock, ExpertsBlock, DeltaNetBlock, SideBlock>;

/// A model as data: all that a back end needs to run it.
struct ModelSpec {
  int width = 0;          ///< Of the residual stream.
  int max_positions = 0;  ///< The context that the model was made for.
  Matrix embedding;       ///< [vocabulary, width]
  std::vector<Block> blocks;
  RmsNorm final_norm;
  Matrix head;                ///< [vocabulary, width]
  float embedding_scale = 1;  ///< The stream starts as this times the token's embedding.
  float logit_cap = 0;        ///< If not 0, a logit x becomes logit_cap * tanh(x / logit_cap).
  std::optional<SideInputs> side_inputs;

  int vocabulary() const { return head.rows; }
  bool tied() const { return head.values.data == embedding.values.data; }
};

}  // namespace treadle
