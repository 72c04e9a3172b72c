#include "families/model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <ranges>

#include "families/decoder.h"
#include "families/generation_config.h"
#include "families/gguf/config.h"
#include "families/gguf/text.h"
#include "families/gguf/weights.h"
#include "families/storage/named_tensors.h"
#include "families/storage/quantize.h"
#include "families/storage/unused_tensors.h"
#include "format/safetensors.h"
#include "format/sidecar_files.h"
#include "model/inspect.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

struct Family {
  std::string_view model_type;
  ModelSpec (*build)(const JsonObject& config, const families::Checkpoint& tensors);
  std::string_view quantization;  ///< If not empty, the only `quant_method` that it can load.
};

constexpr std::array kFamilies{
    Family{"gemma3", families::gemma3},
    Family{"gemma3_text", families::gemma3},
    Family{"gemma4_text", families::gemma4},
    Family{"gemma4_unified_text", families::gemma4_unified},
    Family{"gpt_oss", families::gpt_oss, "mxfp4"},
    Family{"llama", families::llama},
    Family{"ministral", families::mistral},
    Family{"mistral", families::mistral},
    Family{"qwen2", families::qwen2},
    Family{"qwen3", families::qwen3},
    Family{"qwen3_moe", families::qwen3_moe},
    // These turn RoPE along three axes, on which a text token has the same position.
    Family{"qwen2_vl", families::qwen2},
    Family{"qwen2_vl_text", families::qwen2},
    Family{"qwen2_5_vl", families::qwen2},
    Family{"qwen2_5_vl_text", families::qwen2},
    Family{"qwen3_5", families::qwen3_5},
    Family{"qwen3_5_text", families::qwen3_5},
    Family{"qwen3_5_moe", families::qwen3_5_moe},
    Family{"qwen3_5_moe_text", families::qwen3_5_moe},
    Family{"qwen3_vl_text", families::qwen3},
};

const Family& family_of(const JsonObject& config) {
  const auto family = std::ranges::find(kFamilies, config.text("model_type"), &Family::model_type);
  if (family == kFamilies.end()) {
    const auto types = kFamilies | std::views::transform(&Family::model_type);
    config.refuse("model_type", fmt::format("one of {}", fmt::join(types, ", ")));
  }
  for (const std::string& name : config.texts("architectures")) {
    if (name.ends_with("Classification") || name.ends_with("QuestionAnswering") ||
        name.ends_with("RewardModel")) {
      config.refuse("architectures", "a model that generates text");
    }
  }
  return *family;
}

/// Configs use -1 for "none", and an id that the head cannot produce ends nothing.
void add_end_tokens(const std::vector<int64_t>& ids, Model& model) {
  for (const int64_t id : ids) {
    if (id >= 0 && id < model.spec.vocabulary()) model.end_tokens.push_back(id);
  }
  std::ranges::sort(model.end_tokens);
  model.end_tokens.erase(std::ranges::unique(model.end_tokens).begin(), model.end_tokens.end());
}

void add_end_tokens(const JsonObject& fields, Model& model) {
  constexpr int64_t kLimit = std::numeric_limits<TokenId>::max();
  add_end_tokens(fields.integers("eos_token_id", {-kLimit, kLimit}), model);
}

/// Where a model's weights come from, and what is done to them.
struct Weights {
  const TensorSource& tensors;
  bool random = false;
  Quantization quantization{};
};

/// `origin` names the checkpoint in errors.
Model build(const JsonObject& file, const Weights& weights, const std::string& origin) {
  const JsonObject config = file.has("text_config") ? file.object("text_config").over(file) : file;
  const Family& family = family_of(config);
  const families::Scheme scheme = families::read_scheme(config, family.quantization);
  const auto checkpoint = families::quantized(
      families::named_tensors(scheme, weights.tensors, weights.random), weights.quantization);
  Model model{family.build(config, *checkpoint)};
  validate(model.spec);
  families::reject_unused_tensors(weights.tensors, model.spec,
                                  families::find_decoder_prefix(*checkpoint), origin);
  add_end_tokens(file, model);
  add_end_tokens(config, model);
  return model;
}

Model build_folder(const fs::path& folder, const Weights& weights) {
  reject_peft_adapter(folder);
  const JsonObject config = JsonObject::read(folder / "config.json");
  if (!config.has("quantization_config")) reject_modelopt_weights(folder);
  Model model = build(config, weights, folder.string());
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    const JsonObject generation = JsonObject::read(path);
    add_end_tokens(generation, model);
    families::apply_generation_config(generation, model);
  }
  return model;
}

Model build_gguf(const Gguf& file, Quantization quantization) {
  namespace gguf = families::gguf;
  const JsonObject config = gguf::config_of(file);
  const auto weights = std::make_shared<gguf::Weights>(file, config);
  Model model{family_of(config).build(config, *families::quantized(weights, quantization))};
  validate(model.spec);
  weights->finish(model.spec);
  if (file.metadata().text("tokenizer.ggml.model") != "none") {
    add_end_tokens(gguf::end_tokens_of(file), model);
    model.text = gguf::text_of(file);
  }
  families::apply_generation_config(gguf::sampling_of(file), model);
  return model;
}

}  // namespace

Model open_model(const fs::path& path, Quantization quantization) {
  if (fs::is_regular_file(path)) return build_gguf(Gguf(path), quantization);
  check_config(path);  // An unsupported model is reported as such, whatever its files hold.
  return build_folder(path, {*open_safetensors(path), /*random=*/false, quantization});
}

Model open_random_model(const fs::path& folder, Quantization quantization) {
  const auto tensors = random_tensors({.scale = RandomWeights::Scale::benchmark});
  return build_folder(folder, {*tensors, /*random=*/true, quantization});
}

Model make_random_model(std::string_view config, const RandomWeights& weights,
                        Quantization quantization) {
  return build(JsonObject::parse(config, "config.json"),
               {*random_tensors(weights), /*random=*/true, quantization}, "random weights");
}

void check_config(const fs::path& folder) { open_random_model(folder); }

}  // namespace treadle
