#include "families/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace treadle::families {
namespace {

using nlohmann::json;

constexpr int kMaxInteger = std::numeric_limits<int>::max();
constexpr float kMaxBias = 100;

constexpr auto kAppliedFields = std::to_array<std::string_view>(
    {"bad_words_ids", "do_sample", "eos_token_id", "frequency_penalty", "min_new_tokens", "min_p",
     "presence_penalty", "repetition_penalty", "sequence_bias", "suppress_tokens", "temperature",
     "top_k", "top_p"});

/// Fields that do not affect which tokens are generated.
constexpr auto kMetadataFields = std::to_array<std::string_view>(
    {"_commit_hash", "_from_model_config", "attn_implementation", "bos_token_id", "cache_config",
     "cache_implementation", "compile_config", "disable_compile", "pad_token_id",
     "transformers_version", "trust_remote_code", "use_cache"});

/// Fields that are disabled by the value 1. All others are disabled by 0, false or an empty list.
constexpr auto kMultiplicativeFields = std::to_array<std::string_view>(
    {"encoder_repetition_penalty", "guidance_scale", "length_penalty", "num_beam_groups",
     "num_beams", "num_return_sequences", "typical_p"});

bool is_disabled(std::string_view key, const json& value) {
  if (value.is_number())
    return value == (std::ranges::contains(kMultiplicativeFields, key) ? 1 : 0);
  return value == false || value.empty();
}

/// The token of a JSON list that holds exactly one token id.
std::optional<TokenId> get_single_token(const json& sequence) {
  if (!sequence.is_array() || sequence.size() != 1) return std::nullopt;
  const json& id = sequence.front();
  if (!id.is_number_unsigned() || id.get<uint64_t>() > kMaxInteger) return std::nullopt;
  return id.get<TokenId>();
}

/// Converts the fields that bias or ban tokens. `logit_bias` cannot express longer sequences.
void apply_token_biases(const JsonObject& fields, Model& model) {
  using Biases = std::map<TokenId, float>;
  Biases biases;
  // Gemma 4 12B would otherwise put the tokens that close an image or a sound in place of words.
  for (const int64_t id : fields.integers("suppress_tokens", {0, kMaxInteger})) {
    biases[static_cast<TokenId>(id)] = -kMaxBias;
  }
  if (biases.size() > kMaxLogitBiases) {
    fields.refuse("suppress_tokens", fmt::format("at most {} tokens", kMaxLogitBiases));
  }

  // A token keeps the bias that an earlier field gave it.
  const auto apply_entries = [&](std::string_view key, const auto& try_add_entry) {
    const json* entries = fields.find(key);
    if (entries == nullptr) return;
    Biases added;
    bool is_complete = true;
    for (const json& entry : *entries) is_complete &= try_add_entry(entry, added);
    Biases merged = biases;
    merged.merge(added);
    if (merged.size() > kMaxLogitBiases) {
      model.ignored_generation_fields.push_back(
          fmt::format("{} (over {} biased tokens)", key, kMaxLogitBiases));
      return;
    }
    biases = std::move(merged);
    if (!is_complete) {
      model.ignored_generation_fields.push_back(fmt::format("{} (multi-token entries)", key));
    }
  };
  apply_entries("bad_words_ids", [&](const json& entry, Biases& added) {
    const auto token = get_single_token(entry);
    // transformers does not let this field ban an end token.
    if (token && !std::ranges::contains(model.end_tokens, *token)) added[*token] = -kMaxBias;
    return token.has_value();
  });
  apply_entries("sequence_bias", [](const json& entry, Biases& added) {
    if (!entry.is_array() || entry.size() != 2 || !entry[1].is_number()) return false;
    const auto token = get_single_token(entry[0]);
    if (token) added[*token] = std::clamp(entry[1].get<float>(), -kMaxBias, kMaxBias);
    return token.has_value();
  });
  model.default_sampling.logit_bias.assign(biases.begin(), biases.end());
}

/// Returns 0, and lists the field as ignored, if its value is not a `T` in `range`.
template <class T>
T read_or_ignore(const JsonObject& fields, std::string_view key, JsonObject::Range<T> range,
                 Model& model) {
  try {
    if constexpr (std::is_integral_v<T>) {
      return fields.integer(key, range, 0);
    } else {
      return static_cast<T>(fields.number(key, {range.low, range.high}, 0));
    }
  } catch (const Error&) {
    model.ignored_generation_fields.push_back(
        fmt::format("{} (not from {} to {})", key, range.low, range.high));
    return 0;
  }
}

}  // namespace

void apply_generation_config(const JsonObject& fields, Model& model) {
  const auto read_float = [&](std::string_view key, JsonObject::Range<double> range,
                              double fallback) {
    return static_cast<float>(fields.number(key, range, fallback));
  };
  model.default_sampling = {
      .temperature = fields.flag("do_sample", true) ? read_float("temperature", {0, 100}, 1) : 0,
      .top_k = fields.integer("top_k", {-1, kMaxInteger}, 0),
      .top_p = read_float("top_p", {0, 1}, 1),
      .min_p = read_float("min_p", {0, 1}, 0),
      .presence_penalty = read_or_ignore<float>(fields, "presence_penalty", {-2, 2}, model),
      .frequency_penalty = read_or_ignore<float>(fields, "frequency_penalty", {-2, 2}, model),
      .repetition_penalty = read_float("repetition_penalty", {0.01, 100}, 1),
      .min_tokens = read_or_ignore<int>(fields, "min_new_tokens", {0, kMaxInteger}, model),
  };
  apply_token_biases(fields, model);

  for (const std::string& key : fields.keys()) {
    const json* value = fields.find(key);
    if (value != nullptr && !is_disabled(key, *value) &&
        !std::ranges::contains(kAppliedFields, key) &&
        !std::ranges::contains(kMetadataFields, key)) {
      model.ignored_generation_fields.push_back(key);
    }
  }
}

}  // namespace treadle::families
