#include "families/storage/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>

namespace treadle::families {
namespace {

using Method = Scheme::Method;

constexpr int kMaxBlock = 1 << 20;

/// A field that must be one of a few words, in either case. The first is its default.
std::string one_of(const JsonObject& fields, std::string_view key,
                   std::initializer_list<std::string_view> words) {
  std::string word = fields.text(key, std::string(*words.begin()));
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (std::ranges::count(words, word) == 0) {
    fields.refuse(key, fmt::format("{}", fmt::join(words, " or ")));
  }
  return word;
}

int read_bits(const JsonObject& fields, std::string_view key, int most) {
  const int bits = fields.integer(key, {1, 64});
  if (bits != 4 && bits != most) fields.refuse(key, most == 4 ? "4" : "4 or 8");
  return bits;
}

int read_group(const JsonObject& fields) {
  const int group = std::max(0, fields.integer("group_size", {-1, kMaxBlock}, 0));
  if (group % 32 != 0) fields.refuse("group_size", "a multiple of 32, or -1");
  return group;
}

void read_block(const JsonObject& fields, std::string_view key, Scheme& scheme) {
  if (!fields.has(key)) return;
  const std::vector<int64_t> block = fields.integers(key, {1, kMaxBlock});
  if (block.size() != 2 || block[1] % 32 != 0) {
    fields.refuse(key, "rows, and columns that are a multiple of 32");
  }
  scheme.block_rows = static_cast<int>(block[0]);
  scheme.block_columns = static_cast<int>(block[1]);
}

void refuse_if_set(const JsonObject& fields, std::string_view key) {
  if (fields.has(key)) fields.refuse(key, "none");
}

Scheme fp8(const JsonObject& fields) {
  one_of(fields, "fmt", {"e4m3"});
  Scheme scheme{Method::fp8};
  read_block(fields, "weight_block_size", scheme);
  return scheme;
}

Scheme awq(const JsonObject& fields) {
  one_of(fields, "version", {"gemm"});
  one_of(fields, "format", {"gemm"});
  if (!fields.flag("zero_point", true)) fields.refuse("zero_point", "true");
  return {Method::awq, read_bits(fields, "bits", 4), 1, read_group(fields), /*symmetric=*/false};
}

Scheme gptq(const JsonObject& fields) {
  const char* format_key = fields.has("checkpoint_format") ? "checkpoint_format" : "format";
  const bool first_version = one_of(fields, format_key, {"gptq", "gptq_v2"}) == "gptq";
  one_of(fields, "pack_dtype", {"int32"});
  refuse_if_set(fields, "rotation");
  refuse_if_set(fields, "adapter");
  if (fields.flag("is_marlin_format", false)) fields.refuse("is_marlin_format", "false");
  bool symmetric = fields.flag("sym", true);
  if (fields.has("dynamic")) {
    const JsonObject overrides = fields.object("dynamic");
    for (const std::string& modules : overrides.keys()) {
      symmetric &= overrides.object(modules).flag("sym", true);
    }
  }
  return {Method::gptq, read_bits(fields, "bits", 8), 1, read_group(fields),
          symmetric,    first_version ? 1 : 0};
}

Scheme compressed_group(const JsonObject& group) {
  one_of(group, "format",
         {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized"});
  const JsonObject weights = group.object("weights");
  const bool floats = one_of(weights, "type", {"int", "float"}) == "float";
  one_of(weights, "strategy", {"tensor", "channel", "group", "block"});
  Scheme scheme{floats ? Method::fp8 : Method::compressed_integers,
                read_bits(weights, "num_bits", 8), 1, read_group(weights),
                weights.flag("symmetric", true)};
  if (floats && scheme.bits != 8) weights.refuse("num_bits", "8 for floats");
  if (floats && !scheme.symmetric) weights.refuse("symmetric", "true for floats");
  read_block(weights, "block_structure", scheme);
  return scheme;
}

Scheme compressed_tensors(const JsonObject& fields) {
  one_of(fields, "quantization_status", {"compressed", "frozen"});
  if (fields.has("sparsity_config")) one_of(fields.object("sparsity_config"), "format", {"dense"});
  if (fields.has("transform_config") && !fields.object("transform_config").keys().empty()) {
    fields.refuse("transform_config", "no transforms");
  }
  std::optional<Scheme> scheme;
  if (fields.has("config_groups")) {
    const JsonObject groups = fields.object("config_groups");
    for (const std::string& name : groups.keys()) {
      if (!groups.object(name).has("weights")) continue;
      const Scheme each = compressed_group(groups.object(name).over(fields));
      // Only a block's size cannot be told from the shape of its scales.
      if (!scheme || each.block_rows > 1) scheme = each;
    }
  }
  return scheme.value_or(Scheme{});
}

}  // namespace

Scheme read_scheme(const JsonObject& config, std::string_view only_method) {
  if (!config.has("quantization_config")) return {};
  const JsonObject fields = config.object("quantization_config");
  if (!fields.has("quant_method")) config.refuse("quantization_config", "a quant_method");
  const std::string method =
      only_method.empty()
          ? one_of(fields, "quant_method", {"fp8", "awq", "gptq", "compressed-tensors"})
          : one_of(fields, "quant_method", {only_method});
  if (method == "fp8") return fp8(fields);
  if (method == "awq") return awq(fields);
  if (method == "gptq") return gptq(fields);
  return method == "mxfp4" ? Scheme{Method::mxfp4} : compressed_tensors(fields);
}

}  // namespace treadle::families
