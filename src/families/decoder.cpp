#include "families/decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "families/rope.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

constexpr JsonObject::Range<int> kLengths{1, 1 << 24};

}  // namespace

std::string in_layer(int layer, std::string_view part) {
  return fmt::format("layers.{}.{}", layer, part);
}

std::string find_decoder_prefix(const Checkpoint& tensors) {
  for (const char* prefix :
       {"language_model.model.", "model.language_model.", "model.text_model.", ""}) {
    if (tensors.stores(fmt::format("{}norm.weight", prefix))) return prefix;
  }
  return "model.";
}

Decoder::Decoder(const JsonObject& config, std::string_view defaults, const Checkpoint& tensors,
                 Conventions conventions)
    : config_(config.over(JsonObject::parse(defaults, "the family's defaults"))),
      tensors_(tensors),
      conventions_(conventions),
      width_(config_.integer("hidden_size", kWidths)),
      layers_(config_.integer("num_hidden_layers", kCounts)),
      has_window_(config.has("sliding_window") ||
                  std::ranges::count(config.keys(), "sliding_window") == 0),
      layer_types_(config_.texts("layer_types")),
      prefix_(find_decoder_prefix(tensors)) {
  const char* const key = conventions.gelu ? "hidden_activation" : "hidden_act";
  const std::string expected = conventions.gelu ? "gelu_pytorch_tanh" : "silu";
  if (config_.text(key, expected) != expected) config_.refuse(key, '"' + expected + '"');

  const auto known = [&](const std::string& type) {
    return type == "full_attention" || type == conventions.local_layer;
  };
  if (config_.has("layer_types") &&
      (std::ssize(layer_types_) != layers_ || !std::ranges::all_of(layer_types_, known))) {
    config_.refuse("layer_types",
                   fmt::format("{} of full_attention or {}", layers_, conventions.local_layer));
  }

  if (stores(in_layer(layers_, "input_layernorm.weight"))) {
    config_.refuse("num_hidden_layers", "the number of layers in the weights, which hold more");
  }
}

Decoder Decoder::with(const JsonObject& fields) const {
  Decoder changed = *this;
  changed.config_ = fields.over(config_);
  return changed;
}

bool Decoder::is_local(int layer, bool fallback) const {
  return layer_types_.empty() ? fallback : layer_types_[layer] != "full_attention";
}

bool Decoder::slides_late(int layer) const {
  return has_window_ && config_.flag("use_sliding_window", false) &&
         layer >= config_.integer("max_window_layers", {0, kCounts.high}, 28);
}

Tensor Decoder::tensor(TensorRequest request) const {
  request.name.insert(0, prefix_);
  return tensors_.get(request);
}

RmsNorm Decoder::norm(const std::string& name, int size, Role role) const {
  const bool adds_one = conventions_.norms_add_one;
  const Tensor stored =
      tensor({name + ".weight", {size}, adds_one ? Role::norm_minus_one : role, size});
  return {adds_one ? map_floats(stored, [](float weight) { return 1 + weight; }) : stored,
          static_cast<float>(config_.number("rms_norm_eps", {1e-30, 1}))};
}

Linear Decoder::linear(const std::string& name, int rows, int columns, bool bias, Role role) const {
  Linear linear{tensors_.matrix({prefix_ + name, rows, columns, role})};
  if (bias) linear.bias = tensor({name + ".bias", {rows}, Role::bias});
  return linear;
}

ExpertMatrices Decoder::experts(ExpertsRequest request) const {
  request.name.insert(0, prefix_);
  return tensors_.experts(request);
}

AttentionBlock Decoder::attention_frame(int layer, bool slides, Biases biases) const {
  const int heads = config_.integer("num_attention_heads", kCounts);
  const int kv_heads = config_.integer("num_key_value_heads", kCounts, heads);
  const int head_size = config_.integer("head_dim", kCounts, width_ / heads);
  const bool output_bias = biases == Biases::configured && config_.flag("attention_bias", false);
  const int window = slides ? config_.integer("sliding_window", kLengths) : 0;
  return {
      .norm = norm(in_layer(layer, "input_layernorm"), width_),
      .output = linear(in_layer(layer, "self_attn.o_proj"), width_, heads * head_size, output_bias),
      .heads = heads,
      .kv_heads = kv_heads,
      .head_size = head_size,
      .scale = static_cast<float>(1 / std::sqrt(head_size)),
      // A window as long as the context hides nothing, and pages take less memory than its rings.
      .window = window < config_.integer("max_position_embeddings", kLengths) ? window : 0,
      .rope = read_rope(config_, slides ? "sliding_attention" : "full_attention", head_size,
                        conventions_.partial_rope),
      .state = layer,
  };
}

Linear Decoder::attention_input(int layer, std::string_view name, int rows, Biases biases) const {
  return linear(in_layer(layer, "self_attn.").append(name), rows, width_,
                biases == Biases::inputs || config_.flag("attention_bias", false));
}

AttentionBlock Decoder::attention(int layer, bool slides, Biases biases) const {
  AttentionBlock block = attention_frame(layer, is_local(layer, slides), biases);
  block.query = attention_input(layer, "q_proj", block.heads * block.head_size, biases);
  block.key = attention_input(layer, "k_proj", block.kv_heads * block.head_size, biases);
  block.value = attention_input(layer, "v_proj", block.kv_heads * block.head_size, biases);
  return block;
}

AttentionBlock Decoder::normed_attention(int layer, bool slides) const {
  AttentionBlock block = attention(layer, slides);
  block.qk_norm = {norm(in_layer(layer, "self_attn.q_norm"), block.head_size),
                   norm(in_layer(layer, "self_attn.k_norm"), block.head_size)};
  return block;
}

MlpBlock Decoder::mlp(RmsNorm norm, const std::string& name, int inner, bool bias) const {
  return {
      .norm = std::move(norm),
      .gate = linear(name + ".gate_proj", inner, width_, bias),
      .up = linear(name + ".up_proj", inner, width_, bias),
      .down = linear(name + ".down_proj", width_, inner, bias),
      .activation = activation(),
  };
}

MlpBlock Decoder::swiglu(int layer, bool bias) const {
  return mlp(norm(in_layer(layer, "post_attention_layernorm"), width_), in_layer(layer, "mlp"),
             config_.integer("intermediate_size", kWidths), bias);
}

ExpertsBlock Decoder::mixture(RmsNorm norm, const std::string& name, const std::string& router,
                              int count, int active) const {
  ExpertMatrices stacks =
      experts({name, count, config_.integer("moe_intermediate_size", kWidths), width_});
  return {
      .norm = std::move(norm),
      .router = linear(router, count, width_, false, Role::router),
      .active = active,
      .gate_up = {std::move(stacks.gate_up)},
      .down = {std::move(stacks.down)},
      .activation = activation(),
  };
}

ModelSpec Decoder::finish(std::vector<Block> blocks) const {
  ModelSpec spec{.width = width_,
                 .max_positions = config_.integer("max_position_embeddings", kLengths),
                 .blocks = std::move(blocks),
                 .final_norm = norm("norm", width_)};
  std::tie(spec.embedding, spec.head) = tensors_.tables(
      {.embedding = prefix_ + "embed_tokens",
       .head = prefix_.starts_with("language_model.") ? "language_model.lm_head" : "lm_head",
       .vocabulary = config_.integer("vocab_size", kWidths),
       .width = width_,
       .tied = config_.flag("tie_word_embeddings", false)});
  return spec;
}

}  // namespace treadle::families
