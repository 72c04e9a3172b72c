#include "families/gguf/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "families/decoder.h"
#include "families/gguf/blocks.h"

namespace treadle::families::gguf {
namespace {

using nlohmann::json;

constexpr JsonObject::Range<double> kNumbers{0, 1e30};

/// The fields of an architecture, whose keys all begin with its name, on their way into a config.
class Translation {
 public:
  Translation(const Gguf& file, std::string prefix) : file_(file), prefix_(std::move(prefix)) {}

  const Gguf& file() const { return file_; }
  bool stores(const std::string& tensor) const { return file_.tensors().contains(tensor); }
  bool has(const char* key) const { return file_.metadata().has(prefix_ + key); }

  int integer(const char* key, std::optional<int> fallback = {}) const {
    return file_.metadata().integer(prefix_ + key, {0, 1 << 24}, fallback);
  }
  double number(const char* key, std::optional<double> fallback = {}) const {
    return file_.metadata().number(prefix_ + key, kNumbers, fallback);
  }
  bool flag(const char* key, bool fallback) const {
    return file_.metadata().flag(prefix_ + key, fallback);
  }
  std::string text(const char* key, const char* fallback) const {
    return file_.metadata().text(prefix_ + key, fallback);
  }
  [[noreturn]] void refuse(const char* key, std::string_view expected) const {
    file_.metadata().refuse(prefix_ + key, expected);
  }

  /// Layers that only draft tokens come last, and are left out.
  int layers() const {
    const int blocks = file_.metadata().integer(prefix_ + "block_count", kCounts);
    return blocks - file_.metadata().integer(prefix_ + "nextn_predict_layers", {0, blocks - 1}, 0);
  }

  /// Of a field that is one value for all layers, or a list.
  int of_layer(const char* key, int layer) const {
    const std::vector<int64_t> values = file_.metadata().integers(prefix_ + key, {0, 1 << 24});
    if (values.size() != 1 && std::ssize(values) < layers()) refuse(key, "a value for each layer");
    return static_cast<int>(values[values.size() == 1 ? 0 : layer]);
  }

  /// Copies a number, if the file has it.
  void copy(const char* key, json& target, const char* field) const {
    if (has(key)) target[field] = number(key);
  }

  /// `layer_types`, from a list that marks the layers of the `local` type.
  json layer_types(const char* key, const char* local) const {
    json types;
    for (int layer = 0; layer < layers(); ++layer) {
      types.push_back(of_layer(key, layer) != 0 ? local : "full_attention");
    }
    return types;
  }

  json config;

 private:
  const Gguf& file_;
  std::string prefix_;
};

json rope_of(const Translation& from) {
  for (const char* key : {"rope.scale_linear", "rope.scaling.attn_factor"}) {
    if (from.number(key, 1) != 1) from.refuse(key, "1");
  }
  json rope{{"rope_theta", from.number("rope.freq_base", 10000)}};
  const std::string type = from.text("rope.scaling.type", "linear");
  if (type == "linear" && from.number("rope.scaling.factor", 0) > 0) {
    rope.update({{"rope_type", type}, {"factor", from.number("rope.scaling.factor")}});
  } else if (type == "yarn") {
    rope.update({{"rope_type", type}, {"factor", from.number("rope.scaling.factor")}});
    from.copy("rope.scaling.original_context_length", rope, "original_max_position_embeddings");
    from.copy("rope.scaling.yarn_attn_factor", rope, "attention_factor");
    from.copy("rope.scaling.yarn_beta_fast", rope, "beta_fast");
    from.copy("rope.scaling.yarn_beta_slow", rope, "beta_slow");
    rope["truncate"] =
        from.flag("rope.scaling.yarn_truncate", from.config.at("model_type") != "gpt_oss");
  } else if (type != "linear" && type != "none") {
    from.refuse("rope.scaling.type", "none, linear or yarn");
  }
  return rope;
}

void common(Translation& from) {
  if (!from.flag("attention.causal", true) || from.has("pooling_type")) {
    from.refuse(from.has("pooling_type") ? "pooling_type" : "attention.causal",
                "a model that generates text");
  }
  const auto embedding = from.file().tensors().find("token_embd.weight");
  if (embedding == from.file().tensors().end()) {
    fail("{} lacks tensor token_embd.weight", from.file().name());
  }
  const int width = from.integer("embedding_length"), heads = from.integer("attention.head_count");
  const int head_size = from.integer("attention.key_length", width / std::max(heads, 1));
  const bool grouped = from.has("attention.head_count_kv");
  const std::vector<int64_t>& embedding_shape = embedding->second.shape;
  json& config = from.config;
  config.update({
      {"num_hidden_layers", from.layers()},
      {"hidden_size", width},
      {"vocab_size", embedding_shape.size() > 1 ? embedding_shape.front() : 1},
      {"max_position_embeddings", from.integer("context_length")},
      {"num_attention_heads", heads},
      {"num_key_value_heads", grouped ? from.of_layer("attention.head_count_kv", 0) : heads},
      {"head_dim", head_size},
      {"rms_norm_eps", from.number("attention.layer_norm_rms_epsilon")},
      {"attention_bias", from.stores("blk.0.attn_output.bias")},
      {"mlp_bias", from.stores("blk.0.ffn_down.bias")},
      {"tie_word_embeddings", !from.stores("output.weight")},
      {"norm_topk_prob", true},
  });
  if (from.has("feed_forward_length")) {
    config["intermediate_size"] = from.of_layer("feed_forward_length", 0);
  }
  from.copy("expert_count", config, "num_experts");
  from.copy("expert_used_count", config, "num_experts_per_tok");
  from.copy("expert_feed_forward_length", config, "moe_intermediate_size");
  from.copy("final_logit_softcapping", config, "final_logit_softcapping");
  config["rope_parameters"] = rope_of(from);
  config["partial_rotary_factor"] =
      from.number("rope.dimension_count", head_size) / std::max(head_size, 1);
}

void llama(Translation& from) {
  if (from.integer("expert_count", 0) > 0) from.refuse("expert_count", "no experts");
}

void gpt_oss(Translation& from) {
  from.config["num_local_experts"] = from.integer("expert_count");
  from.config["intermediate_size"] = from.integer("expert_feed_forward_length");
  from.config["sliding_window"] = from.integer("attention.sliding_window");
}

void gemma_rope(Translation& from) {
  from.config["rope_parameters"] = {
      {"full_attention", from.config["rope_parameters"]},
      {"sliding_attention", {{"rope_theta", from.number("rope.freq_base_swa", 10000)}}}};
}

void gemma3(Translation& from) {
  json& config = from.config;
  const bool slides = from.integer("attention.sliding_window", 0) > 0;
  from.copy("attention.sliding_window", config, "sliding_window");
  config["sliding_window_pattern"] =
      slides ? from.integer("attention.sliding_window_pattern", 6) : 1;
  // The files leave out the scale of attention. Only the 27B model, of 62 layers, has its own.
  config["query_pre_attn_scalar"] = from.layers() == 62
                                        ? json(from.integer("embedding_length") /
                                               std::max(from.integer("attention.head_count"), 1))
                                        : config["head_dim"];
  gemma_rope(from);
}

/// Full layers divide RoPE's frequencies by 1 where they turn, and by a huge number elsewhere.
double turning_share(const Gguf& file) {
  const auto found = file.tensors().find("rope_freqs.weight");
  if (found == file.tensors().end()) return 1;
  const GgufTensor& tensor = found->second;
  if (tensor.type != GgufType::f32 || tensor.shape.size() != 1 || tensor.shape[0] > kCounts.high) {
    fail("{}: tensor {}: expected a short list in F32", file.name(), tensor.name);
  }
  const auto pairs = static_cast<int>(tensor.shape[0]);
  const std::vector<float> divisors = decode(tensor, 1, 1, pairs).values.to_floats();
  return static_cast<double>(std::ranges::count_if(divisors, [](float x) { return x < 2; })) /
         pairs;
}

void gemma4(Translation& from) {
  json& config = from.config;
  const int last = from.layers() - 1;
  config.update({
      {"layer_types", from.layer_types("attention.sliding_window_pattern", "sliding_attention")},
      {"sliding_window", from.integer("attention.sliding_window")},
      {"head_dim", from.integer("attention.key_length_swa")},
      {"num_kv_shared_layers", from.integer("attention.shared_kv_layers", 0)},
      {"hidden_size_per_layer_input", from.integer("embedding_length_per_layer_input", 0)},
      {"enable_moe_block", from.integer("expert_count", 0) > 0},
      {"use_double_wide_mlp",
       from.of_layer("feed_forward_length", last) != from.of_layer("feed_forward_length", 0)},
  });
  from.copy("expert_used_count", config, "top_k_experts");
  for (int layer = 0; layer <= last; ++layer) {
    json& own = config["per_layer_config"][std::to_string(layer)];
    own["num_key_value_heads"] = from.of_layer("attention.head_count_kv", layer);
    if (config["layer_types"][layer] != "full_attention") continue;
    own["head_dim"] = from.integer("attention.key_length");
    own["attention_k_eq_v"] = !from.stores(fmt::format("blk.{}.attn_v.weight", layer)) &&
                              !from.stores(fmt::format("blk.{}.attn_qkv.weight", layer));
  }
  config["rope_parameters"].update(
      {{"rope_type", "proportional"}, {"partial_rotary_factor", turning_share(from.file())}});
  gemma_rope(from);
}

void qwen3_5(Translation& from) {
  json& config = from.config;
  const int value_heads = from.integer("ssm.time_step_rank");
  config.update({
      {"linear_conv_kernel_dim", from.integer("ssm.conv_kernel")},
      {"linear_key_head_dim", from.integer("ssm.state_size")},
      {"linear_num_key_heads", from.integer("ssm.group_count")},
      {"linear_num_value_heads", value_heads},
      {"linear_value_head_dim", from.integer("ssm.inner_size") / std::max(value_heads, 1)},
  });
  from.copy("full_attention_interval", config, "full_attention_interval");
  from.copy("expert_shared_feed_forward_length", config, "shared_expert_intermediate_size");
  if (from.has("attention.recurrent_layers")) {
    config["layer_types"] = from.layer_types("attention.recurrent_layers", "linear_attention");
  }
}

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  void (*particulars)(Translation& from) = nullptr;
};

constexpr std::array kArchitectures{
    Architecture{"gemma3", "gemma3_text", gemma3},
    Architecture{"gemma4", "gemma4_text", gemma4},
    Architecture{"gpt-oss", "gpt_oss", gpt_oss},
    Architecture{"llama", "llama", llama},
    Architecture{"qwen2", "qwen2"},
    Architecture{"qwen3", "qwen3"},
    Architecture{"qwen35", "qwen3_5_text", qwen3_5},
    Architecture{"qwen35moe", "qwen3_5_moe_text", qwen3_5},
    Architecture{"qwen3moe", "qwen3_moe"},
};

}  // namespace

JsonObject config_of(const Gguf& file) {
  const std::string name = file.metadata().text("general.architecture");
  const auto architecture = std::ranges::find(kArchitectures, name, &Architecture::name);
  if (architecture == kArchitectures.end()) {
    const auto names = kArchitectures | std::views::transform(&Architecture::name);
    file.metadata().refuse("general.architecture",
                           fmt::format("one of {}", fmt::join(names, ", ")));
  }
  Translation from(file, name + ".");
  from.config["model_type"] = architecture->model_type;
  common(from);
  if (architecture->particulars != nullptr) architecture->particulars(from);
  return JsonObject::parse(from.config.dump(), file.name());
}

JsonObject sampling_of(const Gguf& file) {
  constexpr std::string_view kPrefix = "general.sampling.";
  static const std::map<std::string, std::string> field_names{
      {"penalty_repeat", "repetition_penalty"}, {"temp", "temperature"}};
  const JsonObject& metadata = file.metadata();
  json sampling{{"suppress_tokens", metadata.integers("tokenizer.ggml.suppress_tokens",
                                                      {0, std::numeric_limits<int>::max()})}};
  for (const std::string& key : metadata.keys()) {
    if (!key.starts_with(kPrefix) || !metadata.has(key)) continue;
    const std::string name = key.substr(kPrefix.size());
    sampling[field_names.contains(name) ? field_names.at(name) : name] = *metadata.find(key);
  }
  return JsonObject::parse(sampling.dump(), file.name());
}

}  // namespace treadle::families::gguf
