#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/random_tensors.h"
#include "model/spec.h"
#include "treadle/quantization.h"
#include "treadle/sampling_params.h"

namespace treadle {

/// What a GGUF file holds in place of the tokenizer's files.
struct EmbeddedText {
  std::string tokenizer_json;
  std::string chat_template;  ///< Empty for a base model.
  std::string bos_token;
  std::string eos_token;
};

/// A checkpoint whose config and tensor headers have been read and checked, but no weights.
struct Model {
  ModelSpec spec;
  std::vector<TokenId> end_tokens;  ///< From config.json and generation_config.json.
  SamplingParams default_sampling;  ///< From generation_config.json.
  /// The fields of generation_config.json that would change the output, but are not applied.
  std::vector<std::string> ignored_generation_fields;
  std::optional<EmbeddedText> text;
};

/// `path` is a checkpoint's folder, or a GGUF file.
Model open_model(const std::filesystem::path& path, Quantization quantization = {});

/// The same shapes with seeded random weights. Needs only config.json.
Model open_random_model(const std::filesystem::path& folder, Quantization quantization = {});

/// A model with random weights, from the text of a config.json.
Model make_random_model(std::string_view config, const RandomWeights& weights = {},
                        Quantization quantization = {});

/// Throws what `open_model` would about the JSON files. It needs only config.json.
void check_config(const std::filesystem::path& folder);

}  // namespace treadle
