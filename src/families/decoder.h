#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "families/matrices.h"
#include "format/json_object.h"
#include "model/spec.h"

namespace treadle::families {

/// Limits on a config's sizes. They keep every product of sizes in range.
inline constexpr JsonObject::Range<int> kWidths{1, 1 << 20};
inline constexpr JsonObject::Range<int> kCounts{1, 1024};

/// Which of attention's projections have a bias.
enum class Biases {
  configured,  ///< All or none, by `attention_bias`.
  inputs,      ///< The query, the key and the value.
};

/// What a family's code in transformers fixes, and its configs do not say.
struct Conventions {
  bool norms_add_one = false;  ///< To their stored weights.
  bool gelu = false;           ///< In place of SiLU.
  bool partial_rope = false;   ///< `partial_rotary_factor` shortens RoPE's frequencies.
  std::string_view local_layer = "sliding_attention";  ///< The other of its two `layer_types`.
};

/// What transformers' decoder-only models have in common: config fields and tensor names.
/// Names are relative to the decoder, as in "layers.0.mlp.up_proj".
class Decoder {
 public:
  /// `defaults` is a JSON object: what the family assumes of fields that a config leaves out.
  Decoder(const JsonObject& config, std::string_view defaults, const Checkpoint& tensors,
          Conventions conventions = {});

  /// The same decoder, with these fields in place of the config's.
  Decoder with(const JsonObject& fields) const;

  const JsonObject& config() const { return config_; }
  int width() const { return width_; }
  int layers() const { return layers_; }

  /// False only if `sliding_window` is null, which overrides the family's default.
  bool has_window() const { return has_window_; }
  /// With `use_sliding_window`, the layers from `max_window_layers` on slide.
  bool slides_late(int layer) const;
  /// Whether the layer's type is not full attention, by `layer_types` if the config has it.
  bool is_local(int layer, bool fallback) const;

  bool stores(const std::string& name) const { return tensors_.stores(prefix_ + name); }
  Tensor tensor(TensorRequest request) const;
  RmsNorm norm(const std::string& name, int size, Role role = Role::norm) const;
  Linear linear(const std::string& name, int rows, int columns, bool bias,
                Role role = Role::projection) const;
  ExpertMatrices experts(ExpertsRequest request) const;

  /// Grouped-query attention with RoPE, but with no query, key or value yet.
  AttentionBlock attention_frame(int layer, bool slides, Biases biases = Biases::configured) const;
  /// One of those, such as "q_proj".
  Linear attention_input(int layer, std::string_view name, int rows,
                         Biases biases = Biases::configured) const;
  /// All of it. `layer_types` overrides `slides`, if the config has it.
  AttentionBlock attention(int layer, bool slides, Biases biases = Biases::configured) const;
  /// The same, with a norm on each query and key head.
  AttentionBlock normed_attention(int layer, bool slides) const;

  GatedActivation activation() const { return conventions_.gelu ? kGatedGelu : GatedActivation{}; }
  /// The gated MLP in the module `name`, after `norm`.
  MlpBlock mlp(RmsNorm norm, const std::string& name, int inner, bool bias = false) const;
  MlpBlock swiglu(int layer, bool bias) const;
  /// The `count` experts in the module `name`, after `norm`, with their router.
  ExpertsBlock mixture(RmsNorm norm, const std::string& name, const std::string& router, int count,
                       int active) const;

  /// Puts the embedding before the blocks, and the final norm and the head after them.
  ModelSpec finish(std::vector<Block> blocks) const;

 private:
  JsonObject config_;
  const Checkpoint& tensors_;
  Conventions conventions_;
  int width_;
  int layers_;
  bool has_window_;
  std::vector<std::string> layer_types_;
  std::string prefix_;
};

/// The prefix of the decoder's tensor names: "model.", "" if it was saved without its head, or a
/// longer one if it is the text model of a multimodal checkpoint.
std::string find_decoder_prefix(const Checkpoint& tensors);

/// "layers.LAYER.PART"
std::string in_layer(int layer, std::string_view part);

/// Each family turns a config and its tensors into a spec.
ModelSpec gemma3(const JsonObject& config, const Checkpoint& tensors);
ModelSpec gemma4(const JsonObject& config, const Checkpoint& tensors);
ModelSpec gemma4_unified(const JsonObject& config, const Checkpoint& tensors);
ModelSpec gpt_oss(const JsonObject& config, const Checkpoint& tensors);
ModelSpec llama(const JsonObject& config, const Checkpoint& tensors);
ModelSpec mistral(const JsonObject& config, const Checkpoint& tensors);
ModelSpec qwen2(const JsonObject& config, const Checkpoint& tensors);
ModelSpec qwen3(const JsonObject& config, const Checkpoint& tensors);
ModelSpec qwen3_5(const JsonObject& config, const Checkpoint& tensors);
ModelSpec qwen3_5_moe(const JsonObject& config, const Checkpoint& tensors);
ModelSpec qwen3_moe(const JsonObject& config, const Checkpoint& tensors);

}  // namespace treadle::families
