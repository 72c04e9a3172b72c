#include "backend/mlx/blocks.h"

#include <mlx/compile.h>
#include <mlx/fast.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/error.h"

namespace treadle::mlx {
namespace {

using mx::array;
using Use = Loader::Use;

using Map = std::function<array(const array&)>;
using Product = std::function<array(Pass&, const array&)>;
using Activation = std::function<array(const array& gate, const array& up)>;

/// From this many pairs of token and expert, it pays to sort them by expert.
constexpr size_t kSortedRoutes = 64;

array times(const array& x, float factor) { return factor == 1 ? x : x * factor; }

array activate(const GatedActivation& form, array gate, array up) {
  if (std::isfinite(form.clamp)) {
    gate = mx::minimum(gate, array(form.clamp));
    up = mx::clip(up, array(-form.clamp), array(form.clamp));
  }
  const array logit = form.cubic == 0 ? times(gate, form.alpha)
                                      : gate * (mx::square(gate) * form.cubic + form.alpha);
  return gate * mx::sigmoid(logit) * (form.up_offset == 0 ? up : up + form.up_offset);
}

Activation lower_activation(const GatedActivation& form) {
  std::function fused = [form](const std::vector<array>& inputs) {
    return std::vector{activate(form, inputs[0], inputs[1])};
  };
  // On the CPU, MLX would run a C++ compiler.
  if (on_metal()) fused = mx::compile(fused, /*shapeless=*/true);
  return [fused](const array& gate, const array& up) { return fused({gate, up})[0]; };
}

/// Turns [tokens, heads, 1, size], each token as a sequence of its own.
auto lower_rope(const Rope& rope) {
  const int half = static_cast<int>(rope.frequencies.size());
  std::vector<float> inverses(half);
  std::ranges::transform(rope.frequencies, inverses.begin(), [](float f) { return 1 / f; });
  return [half, periods = array(inverses.begin(), {half}), scale = rope.scale](const Pass& pass,
                                                                               const array& x) {
    const array turned = mx::fast::rope(x, 2 * half, /*traditional=*/false, std::nullopt, 1,
                                        pass.positions, periods);
    return times(turned, scale);
  };
}

/// Some tokens of [tokens, heads, 1, size], as [1, heads, count, size].
array by_head(const array& x, int first, int count) {
  return mx::swapaxes(span_of(x, 0, first, count), 0, 2);
}

struct Attention {
  int state = 0;
  int window = 0;
  float scale = 0;
  std::optional<array> sinks;

  /// [tokens, heads, 1, size] to [tokens, heads * size]. Rows differ in length: each is one call.
  array operator()(Pass& pass, const array& queries) const {
    // Metal's fused kernels keep the scores in float32. The CPU has them in the inputs' type.
    const mx::Dtype type = on_metal() ? mx::bfloat16 : mx::float32;
    const array typed = mx::astype(queries, type);
    const auto typed_sinks = sinks ? std::optional(mx::astype(*sinks, type)) : std::nullopt;
    std::vector<array> results;
    int first = 0;
    for (size_t row = 0; row < pass.rows.size(); ++row) {
      const int count = pass.counts[row];
      if (count == 0) continue;
      const Pass::Context& context = pass.contexts.at(state)[row];
      const int held = context.keys.shape(2);
      const int seen = window > 0 ? std::min(held, window + count - 1) : held;
      const array keys = span_of(context.keys, 2, held - seen, seen);
      const array result = mx::fast::scaled_dot_product_attention(
          by_head(typed, first, count), keys, span_of(context.values, 2, held - seen, seen), scale,
          window > 0 && seen > window ? window : -1, count > 1 ? "causal" : "", std::nullopt,
          typed_sinks);
      results.push_back(mx::reshape(mx::swapaxes(result, 1, 2), {count, -1}));
      pass.bytes_read += 2 * static_cast<int64_t>(keys.size()) * pass.cache.element_bytes();
      first += count;
    }
    return mx::concatenate(std::move(results), 0);
  }
};

class Lowering {
 public:
  Lowering(const ModelSpec& spec, Loader& loader)
      : loader_(loader),
        model_{.embedding = loader.add(spec.embedding), .embedding_scale = spec.embedding_scale} {
    if (spec.side_inputs) add(*spec.side_inputs);
    for (const Block& block : spec.blocks) {
      std::visit([this](const auto& typed) { this->add(typed); }, block);
    }
    const Map norm = lower(spec.final_norm);
    const Product head = product(spec.tied() ? model_.embedding : loader.add(spec.head));
    push([=, cap = spec.logit_cap](Pass& pass) {
      pass.stream = head(pass, norm(pass.stream));
      if (cap != 0) pass.stream = mx::tanh(pass.stream / cap) * cap;
    });
  }

  LoweredModel take() && { return std::move(model_); }

 private:
  void push(Stage stage) { model_.for_outputs.push_back(std::move(stage)); }

  array vector(const Tensor& tensor) {
    return loader_.add(tensor, {static_cast<int>(tensor.element_count())});
  }

  Map lower(const RmsNorm& norm) {
    return [weight = vector(norm.weight), epsilon = norm.epsilon](const array& x) {
      return mx::fast::rms_norm(x, weight, epsilon);
    };
  }

  Map lower(const std::optional<RmsNorm>& norm) { return norm ? lower(*norm) : std::identity(); }

  static Product product(const Weights& weights, const std::optional<array>& bias = {}) {
    return [=](Pass& pass, const array& x) {
      pass.bytes_read += weights.bytes();
      const array y = weights.multiply(pass.convert(x, weights.input_type));
      return bias ? y + *bias : y;
    };
  }

  Product lower(const Linear& linear, Use use = Use::product) {
    return product(loader_.add(linear.weight, use),
                   linear.bias ? std::optional(vector(*linear.bias)) : std::nullopt);
  }

  auto lower(const Join& join) {
    return [norm = lower(join.norm), scale = join.scale](Pass& pass, const array& output) {
      pass.stream = times(pass.stream + norm(output), scale);
    };
  }

  /// Gives [tokens, heads, 1, size].
  Product lower_heads(const Linear& linear, int size, const std::optional<RmsNorm>& norm) {
    return [project = lower(linear), norm = lower(norm), size](Pass& pass, const array& x) {
      return norm(mx::unflatten(project(pass, x), 1, {-1, 1, size}));
    };
  }

  Product lower_mlp(const auto& mlp, const GatedActivation& form) {
    return [gate = lower(mlp.gate), up = lower(mlp.up), down = lower(mlp.down),
            activation = lower_activation(form)](Pass& pass, const array& x) {
      return down(pass, activation(gate(pass, x), up(pass, x)));
    };
  }

  void add(const AttentionBlock& block) {
    push([norm = lower(block.norm)](Pass& pass) { pass.normed = norm(pass.stream); });
    if (!block.borrows_state) add_keys_and_values(block);

    const Product query =
        lower_heads(block.query, block.head_size,
                    block.qk_norm ? std::optional(block.qk_norm->query) : std::nullopt);
    const Attention attention{block.state, block.window, block.scale,
                              block.sinks ? std::optional(vector(*block.sinks)) : std::nullopt};
    const Product gate = block.output_gate ? lower(*block.output_gate) : nullptr;
    push([=, rope = lower_rope(block.rope), output = lower(block.output),
          join = lower(block.join)](Pass& pass) {
      array mixed = attention(pass, rope(pass, query(pass, *pass.normed)));
      if (gate) mixed = mixed * mx::sigmoid(gate(pass, *pass.normed));
      join(pass, output(pass, mixed));
    });
  }

  void add_keys_and_values(const AttentionBlock& block) {
    const Product key =
        lower_heads(block.key, block.head_size,
                    block.qk_norm ? std::optional(block.qk_norm->key) : std::nullopt);
    const Product value = lower_heads(block.value, block.head_size, block.value_norm);
    push([=, rope = lower_rope(block.rope), state = block.state](Pass& pass) {
      const array keys = rope(pass, key(pass, *pass.normed)), values = value(pass, *pass.normed);
      int first = 0;
      for (const Row& row : pass.rows) {
        pass.contexts[state].push_back(
            {pass.cache.extend(state, 0, row, by_head(keys, first, row.count)),
             pass.cache.extend(state, 1, row, by_head(values, first, row.count))});
        first += row.count;
      }
    });
    std::ranges::move(std::exchange(model_.for_outputs, {}),
                      std::back_inserter(model_.for_every_token));
  }

  void add(const MlpBlock& block) {
    push([norm = lower(block.norm), mlp = lower_mlp(block, block.activation),
          join = lower(block.join)](Pass& pass) { join(pass, mlp(pass, norm(pass.stream))); });
  }

  struct Stack {
    Weights weights;
    std::optional<array> bias;  ///< [experts, 1, rows]

    array operator()(const array& x, const array& experts, bool sorted) const {
      const array y = weights.multiply(x, experts, sorted);
      return bias ? y + mx::take(*bias, experts, 0) : y;
    }
  };

  Stack lower_stack(const Linear& linear) {
    Stack stack{loader_.add(linear.weight, Use::stack)};
    const Matrix& matrix = linear.weight;
    if (linear.bias) stack.bias = loader_.add(*linear.bias, {matrix.count, 1, matrix.rows});
    return stack;
  }

  /// From [tokens, width] and the [tokens, active] experts chosen, gives [tokens, active, width].
  auto lower_experts(const ExpertsBlock& block) {
    return [gate_up = lower_stack(block.gate_up), down = lower_stack(block.down),
            activation = lower_activation(block.activation)](Pass& pass, const array& x,
                                                             const array& chosen) {
      const int64_t stack_bytes = gate_up.weights.bytes() + down.weights.bytes();
      pass.routings.push_back({chosen, stack_bytes / down.weights.values.shape(0)});
      const auto run = [&](const array& inputs, const array& experts, bool sorted) {
        const std::vector<array> halves =
            mx::split(mx::unflatten(gate_up(inputs, experts, sorted), -1, {-1, 2}), 2, -1);
        const array inner = activation(mx::squeeze(halves[0], -1), mx::squeeze(halves[1], -1));
        return mx::squeeze(down(inner, experts, sorted), -2);
      };
      if (chosen.size() < kSortedRoutes) return run(mx::expand_dims(x, {1, 2}), chosen, false);

      const array flat = mx::flatten(chosen), order = mx::argsort(flat);
      const array tokens = mx::floor_divide(order, array(chosen.shape(1), order.dtype()));
      const array outputs =
          run(mx::expand_dims(mx::take(x, tokens, 0), 1), mx::take(flat, order), true);
      return mx::unflatten(mx::take(outputs, mx::argsort(order), 0), 0, chosen.shape());
    };
  }

  /// Takes the stream after the block's norm.
  Product lower(const SharedExpert& shared, const GatedActivation& form) {
    const Map norm = shared.norm ? lower(*shared.norm) : nullptr;
    const Product weight = shared.weight ? lower(*shared.weight, Use::exact_product) : nullptr;
    return [=, mlp = lower_mlp(shared, form), output_norm = lower(shared.output_norm)](
               Pass& pass, const array& normed) {
      const array x = norm ? norm(pass.stream) : normed, y = output_norm(mlp(pass, x));
      return weight ? y * mx::sigmoid(weight(pass, x)) : y;
    };
  }

  void add(const ExpertsBlock& block) {
    const Map router_norm = block.router_norm ? lower(*block.router_norm) : nullptr;
    const auto scales =
        block.expert_scales ? std::optional(vector(*block.expert_scales)) : std::nullopt;
    const Product shared = block.shared ? lower(*block.shared, block.activation) : nullptr;
    push([=, norm = lower(block.norm), router = lower(block.router, Use::exact_product),
          active = block.active, experts = lower_experts(block),
          routed_norm = lower(block.routed_norm), join = lower(block.join)](Pass& pass) {
      const array x = norm(pass.stream);
      const array logits = router(pass, router_norm ? router_norm(pass.stream) : x);
      // The sort is stable, so ties go to the lower index.
      const array chosen = mx::contiguous(span_of(mx::argsort(-logits, 1), 1, 0, active));
      array weights = mx::softmax(mx::take_along_axis(logits, chosen, 1), 1);
      if (scales) weights = weights * mx::take(*scales, chosen);
      const array routed =
          routed_norm(mx::sum(experts(pass, x, chosen) * mx::expand_dims(weights, 2), 1));
      join(pass, shared ? routed + shared(pass, x) : routed);
    });
  }

  void add(const SideInputs& side) {
    model_.side_inputs = [table = loader_.add(side.table), scale = side.table_scale,
                          project = lower_heads({side.projection}, side.size, side.norm)](
                             Pass& pass, const array& ids) {
      const array projected = project(pass, pass.stream);
      pass.side_inputs =
          projected + mx::reshape(times(table.look_up(ids), scale), projected.shape());
    };
  }

  void add(const SideBlock& block) {
    push([gate = lower(block.gate), down = lower(block.down), index = block.index,
          activation = lower_activation(block.activation), join = lower(block.join)](Pass& pass) {
      const array side = mx::flatten(span_of(*pass.side_inputs, 1, index, 1), 1);
      join(pass, down(pass, activation(gate(pass, pass.stream), side)));
    });
  }

  static void add(const DeltaNetBlock& block) {
    fail("tensor {}: the MLX back end cannot run delta-net layers", block.convolution.name);
  }

  Loader& loader_;
  LoweredModel model_;
};

}  // namespace

LoweredModel lower(const ModelSpec& spec, Loader& loader) { return Lowering(spec, loader).take(); }

}  // namespace treadle::mlx
