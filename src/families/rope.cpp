// The frequencies are rounded to float32 wherever transformers rounds them: at position
// 100,000 the last bit of one can turn a head by 0.006 radians.

#include "families/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace treadle::families {
namespace {

constexpr JsonObject::Range<double> kPositive{1e-6, 1e12};
constexpr JsonObject::Range<double> kThetas{1.001, 1e12};
constexpr double kTurn = 2 * std::numbers::pi;

/// The RoPE fields for a layer type, over the config itself, where older files keep some of them.
JsonObject settings_of(const JsonObject& config, const std::string& layer_type) {
  // With a base of their own, sliding layers take nothing that was meant for the others.
  if (layer_type == "sliding_attention" && config.has("rope_local_base_freq")) {
    const double theta = config.number("rope_local_base_freq", kThetas);
    auto local = JsonObject::parse(fmt::format(R"({{"rope_theta": {}}})", theta), "RoPE");
    if (!config.has("rope_parameters")) return local;
    const JsonObject settings = config.object("rope_parameters");
    return settings.has(layer_type) ? settings.object(layer_type).over(local) : local;
  }
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!config.has(key)) return config;
  const JsonObject settings = config.object(key);
  const bool per_type = settings.has("full_attention") || settings.has("sliding_attention");
  return (per_type ? settings.object(layer_type) : settings).over(config);
}

double theta_of(const JsonObject& settings) { return settings.number("rope_theta", kThetas); }

double original_length(const JsonObject& settings) {
  const char* key = "original_max_position_embeddings";
  return settings.number(settings.has(key) ? key : "max_position_embeddings", kPositive);
}

/// Positions per radian, for each pair of dimensions.
std::vector<float> periods(const JsonObject& settings, int head_size) {
  const double theta = static_cast<float>(theta_of(settings));
  std::vector<float> periods;
  for (int i = 0; i < head_size; i += 2) {
    periods.push_back(static_cast<float>(std::pow(theta, static_cast<float>(i) / head_size)));
  }
  return periods;
}

Rope linear(const JsonObject& settings, int head_size, float factor) {
  Rope rope;
  for (const float period : periods(settings, head_size)) {
    rope.frequencies.push_back(1 / period / factor);
  }
  return rope;
}

/// The frequencies of a whole head, of which only the fastest turn.
Rope proportional(const JsonObject& settings, int head_size, double share) {
  Rope rope = linear(settings, head_size, settings.number("factor", kPositive, 1));
  const auto turning = static_cast<int>(share * head_size) / 2;
  std::fill(rope.frequencies.begin() + turning, rope.frequencies.end(), 0);
  return rope;
}

/// Slows the frequencies that turn few times in the original context, and keeps the fast ones.
Rope llama3(const JsonObject& settings, int head_size) {
  const auto factor = static_cast<float>(settings.number("factor", kPositive));
  const double low = settings.number("low_freq_factor", kPositive);
  const double high = settings.number("high_freq_factor", {low, kPositive.high});
  const double length = original_length(settings);

  Rope rope = linear(settings, head_size, 1);
  for (float& frequency : rope.frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTurn);
    if (wavelength >= static_cast<float>(length / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(length / high)) {
      const float turns = 1 / wavelength * static_cast<float>(length);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return rope;
}

double yarn_scale(const JsonObject& settings, double factor) {
  const auto growth = [&](double rate) {
    return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
  };
  const double rate = settings.number("mscale", {0, 1e3}, 0);
  const double shared_rate = settings.number("mscale_all_dim", {0, 1e3}, 0);
  const double scale = rate > 0 && shared_rate > 0 ? growth(rate) / growth(shared_rate) : growth(1);
  return settings.number("attention_factor", kPositive, scale);
}

/// The same aim as `llama3`, with a ramp that is linear in the index of the frequency.
Rope yarn(const JsonObject& settings, int head_size) {
  const double length = original_length(settings);
  const double factor = settings.number(
      "factor", kPositive, settings.number("max_position_embeddings", kPositive) / length);
  const auto index_that_turns = [&](double times) {
    return head_size * std::log(length / (times * kTurn)) / (2 * std::log(theta_of(settings)));
  };
  double low = index_that_turns(settings.number("beta_fast", kPositive, 32));
  double high = index_that_turns(settings.number("beta_slow", kPositive, 1));
  if (settings.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, head_size - 1.0);
  const auto span = static_cast<float>(high == low ? 0.001 : high - low);

  Rope rope{.scale = static_cast<float>(yarn_scale(settings, factor))};
  for (const float period : periods(settings, head_size)) {
    const auto index = static_cast<float>(rope.frequencies.size());
    const float kept = 1 - std::clamp((index - static_cast<float>(low)) / span, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * period);
    rope.frequencies.push_back(slowed * (1 - kept) + 1 / period * kept);
  }
  return rope;
}

}  // namespace

Rope read_rope(const JsonObject& config, const std::string& layer_type, int head_size,
               bool partial) {
  const JsonObject settings = settings_of(config, layer_type);
  const char* key = settings.has("rope_type") ? "rope_type" : "type";
  const std::string type = settings.text(key, "default");
  const double share = settings.number("partial_rotary_factor", {kPositive.low, 1}, 1);
  if (type == "proportional") return proportional(settings, head_size, share);

  if (share != 1) {
    if (!partial) settings.refuse("partial_rotary_factor", "1");
    head_size = static_cast<int>(head_size * share);
  }
  if (type == "default" || type == "mrope") return linear(settings, head_size, 1);
  if (type == "linear") return linear(settings, head_size, settings.number("factor", kPositive));
  if (type == "llama3") return llama3(settings, head_size);
  if (type == "yarn") return yarn(settings, head_size);
  settings.refuse(key, "the RoPE type default, linear, llama3, proportional or yarn");
}

}  // namespace treadle::families
