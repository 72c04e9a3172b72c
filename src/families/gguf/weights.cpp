#include "families/gguf/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "families/decoder.h"
#include "families/gguf/blocks.h"
#include "format/tensor_views.h"

namespace treadle::families::gguf {
namespace {

using Names = std::map<std::string_view, std::string_view>;

/// Modules, whose tensors keep their ".weight" and ".bias", and then tensors that are named whole.
const Names& outer_names() {
  static const Names names{
      {"lm_head", "output"},
      {"model.embed_tokens", "token_embd"},
      {"model.embed_tokens_per_layer", "per_layer_token_embd"},
      {"model.norm", "output_norm"},
      {"model.per_layer_model_projection", "per_layer_model_proj"},
      {"model.per_layer_projection_norm", "per_layer_proj_norm"},
  };
  return names;
}

const Names& layer_names() {
  static const Names names{
      {"input_layernorm", "attn_norm"},
      {"linear_attn.conv1d", "ssm_conv1d"},
      {"linear_attn.in_proj_a", "ssm_alpha"},
      {"linear_attn.in_proj_b", "ssm_beta"},
      {"linear_attn.in_proj_qkv", "attn_qkv"},
      {"linear_attn.in_proj_z", "attn_gate"},
      {"linear_attn.norm", "ssm_norm"},
      {"linear_attn.out_proj", "ssm_out"},
      {"mlp.down_proj", "ffn_down"},
      {"mlp.gate", "ffn_gate_inp"},
      {"mlp.gate_proj", "ffn_gate"},
      {"mlp.router", "ffn_gate_inp"},
      {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
      {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
      {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
      {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
      {"mlp.up_proj", "ffn_up"},
      {"per_layer_input_gate", "inp_gate"},
      {"per_layer_projection", "proj"},
      {"post_attention_layernorm", "post_attention_norm"},
      {"post_feedforward_layernorm", "post_ffw_norm"},
      {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
      {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
      {"post_per_layer_input_norm", "post_norm"},
      {"pre_feedforward_layernorm", "ffn_norm"},
      {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
      {"router.proj", "ffn_gate_inp"},
      {"self_attn.k_norm", "attn_k_norm"},
      {"self_attn.k_proj", "attn_k"},
      {"self_attn.o_proj", "attn_output"},
      {"self_attn.q_norm", "attn_q_norm"},
      {"self_attn.q_proj", "attn_q"},
      {"self_attn.v_proj", "attn_v"},

      {"layer_scalar", "layer_output_scale.weight"},
      {"linear_attn.A_log", "ssm_a"},
      {"linear_attn.dt_bias", "ssm_dt.bias"},
      {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
      {"mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"},
      {"router.per_expert_scale", "ffn_down_exps.scale"},
      {"router.scale", "ffn_gate_inp.scale"},
      {"self_attn.sinks", "attn_sinks.weight"},
  };
  return names;
}

/// Where a matrix lies if the converter has fused it with others.
struct Fusion {
  std::string_view part;
  std::string_view whole;
  int from_end = 0;  ///< It begins so many times its own rows before the end. Zero is the start.
};

constexpr std::array kFusions{
    Fusion{"attn_q", "attn_qkv"},
    Fusion{"attn_k", "attn_qkv", 2},
    Fusion{"attn_v", "attn_qkv", 1},
    Fusion{"attn_qkv", "attn_qkv_gate"},
    Fusion{"attn_gate", "attn_qkv_gate", 1},
    Fusion{"ssm_beta", "ssm_beta_alpha"},
    Fusion{"ssm_alpha", "ssm_beta_alpha", 1},
};

/// The number that follows `prefix` in a name, and what follows its dot. Or -1 and the whole name.
std::pair<int, std::string> split_layer(const std::string& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return {-1, name};
  int layer = -1;
  const char* dot = std::from_chars(&name[prefix.size()], &name[name.size()], layer).ptr;
  if (layer < 0 || *dot != '.') return {-1, name};
  return {layer, dot + 1};
}

/// "blk.3.attn_q.weight" is {3, "attn_q", ".weight"}. Outside the layers, `layer` is -1.
struct StoredName {
  explicit StoredName(const std::string& name) {
    std::tie(layer, part) = split_layer(name, "blk.");
    const size_t dot = std::min(part.find('.'), part.size());
    suffix = part.substr(dot);
    part.resize(dot);
  }

  std::string with_part(std::string_view other) const {
    return fmt::format("blk.{}.{}{}", layer, other, suffix);
  }

  int layer = -1;
  std::string part, suffix;
};

std::vector<int64_t> without_ones(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

Weights::Weights(const Gguf& file, JsonObject config)
    : file_(file), config_(std::move(config)), model_type_(config_.text("model_type")) {}

std::string Weights::stored_name(const std::string& name) const {
  const auto [layer, rest] = split_layer(name, "model.layers.");
  const Names& names = layer >= 0 ? layer_names() : outer_names();
  const std::string prefix = layer >= 0 ? fmt::format("blk.{}.", layer) : "";
  if (names.contains(rest)) return prefix + std::string(names.at(rest));
  const size_t dot = std::min(rest.rfind('.'), rest.size());
  const auto module = names.find(rest.substr(0, dot));
  if (module == names.end()) return "";
  const bool older = model_type_ == "llama" || model_type_ == "qwen2" || model_type_ == "qwen3" ||
                     model_type_ == "qwen3_moe";
  const bool before_mlp = older && module->second == "post_attention_norm";
  return fmt::format("{}{}{}", prefix, before_mlp ? "ffn_norm" : module->second, rest.substr(dot));
}

const GgufTensor& Weights::find(const std::string& stored) const {
  if (!file_.tensors().contains(stored)) fail("{} lacks tensor {}", file_.name(), stored);
  used_.insert(stored);
  return file_.tensors().at(stored);
}

Matrix Weights::whole(const std::string& stored, int count, int rows, int columns) const {
  const GgufTensor& tensor = find(stored);
  const std::vector<int64_t> shape = without_ones({count, rows, columns});
  if (without_ones(tensor.shape) != shape || columns % block_of(tensor.type).weights != 0) {
    fail("{}: tensor {}: expected shape {} from the metadata{}, found {}", file_.name(), stored,
         shape, columns == 1 ? ", in floats" : "", tensor.shape);
  }
  return decode(tensor, count, rows, columns);
}

/// The last rows belong to a delta net's value heads, `unit` to each. transformers keeps the heads
/// of a key head together, and llama.cpp deals them out in turn.
std::vector<int> Weights::value_head_order(int rows, int unit) const {
  const int heads = config_.integer("linear_num_value_heads", kCounts);
  const int key_heads = config_.integer("linear_num_key_heads", kCounts);
  if (heads % key_heads != 0)
    config_.refuse("linear_num_key_heads", "a divisor of the value heads");
  const int share = heads / key_heads, first = rows - heads * unit;
  if (share == 1) return {};
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 0; i < heads * unit; ++i) {
    const int head = i / unit;
    order[first + i] = first + (head % share * key_heads + head / share) * unit + i % unit;
  }
  return order;
}

std::vector<int> Weights::row_order(std::string_view part, int rows) const {
  if (model_type_ == "llama" && (part == "attn_q" || part == "attn_k")) {
    // llama.cpp turns neighbours in a head, and transformers dimensions half a head apart.
    const int size = config_.integer("head_dim", kCounts), half = size / 2;
    if (size % 2 != 0) config_.refuse("head_dim", "an even number");
    std::vector<int> order(rows);
    for (int row = 0; row < rows; ++row) {
      order[row] = row - row % size + row % half * 2 + row % size / half;
    }
    return order;
  }
  if (part == "attn_qkv" || part == "attn_gate" || part == "ssm_conv1d") {
    return value_head_order(rows, config_.integer("linear_value_head_dim", kCounts));
  }
  if (part == "ssm_alpha" || part == "ssm_beta" || part == "ssm_a" || part == "ssm_dt") {
    return value_head_order(rows, 1);
  }
  return {};
}

Matrix Weights::rows_of(const std::string& stored, int rows, int columns) const {
  const StoredName name(stored);
  const auto fusion = std::ranges::find(kFusions, name.part, &Fusion::part);
  const bool fused = !file_.tensors().contains(stored) && fusion != kFusions.end() &&
                     file_.tensors().contains(name.with_part(fusion->whole));
  const std::string source = fused ? name.with_part(fusion->whole) : stored;
  const int total = fused ? std::max(static_cast<int>(find(source).shape[0]), rows) : rows;
  const int first = fused && fusion->from_end > 0 ? total - fusion->from_end * rows : 0;
  if (first < 0) fail("{}: tensor {} has too few rows: {}", file_.name(), source, total);
  Matrix matrix = whole(source, 1, total, columns);

  std::vector<int> order = row_order(name.part, rows);
  if (order.empty()) {
    if (!fused) return matrix;
    order.resize(rows);
    std::iota(order.begin(), order.end(), 0);
  }
  for (int& row : order) row += first;
  return select_rows(matrix, order);
}

Matrix Weights::gate_and_up(const std::string& layer, const char* suffix, int count, int rows,
                            int columns) const {
  if (const std::string both = layer + "ffn_gate_up_exps" + suffix;
      file_.tensors().contains(both)) {
    return interleave_halves(whole(both, count, 2 * rows, columns));
  }
  if (int64_t{2} * count * rows > std::numeric_limits<int>::max()) {
    fail("{}: {} experts of {} rows are too many", file_.name(), count, rows);
  }
  const std::array halves{whole(layer + "ffn_gate_exps" + suffix, count, rows, columns),
                          whole(layer + "ffn_up_exps" + suffix, count, rows, columns)};
  return stack(std::array{interleave_halves(stack(halves, 1))}, count);
}

bool Weights::stores(const std::string& name) const {
  const std::string stored = stored_name(name);
  return !stored.empty() && file_.tensors().contains(stored) &&
         StoredName(stored).layer < config_.integer("num_hidden_layers", kCounts);
}

Tensor Weights::get(const TensorRequest& request) const {
  const std::string stored = stored_name(request.name);
  const StoredName name(stored);
  const auto rows = static_cast<int>(request.shape.front());
  const auto columns = static_cast<int>(request.shape.size() > 1 ? request.shape.back() : 1);
  const Matrix matrix =
      name.part == "ffn_gate_up_exps"
          ? gate_and_up(fmt::format("blk.{}.", name.layer), ".bias", rows, columns / 2, 1)
          : rows_of(stored, rows, columns);
  if (matrix.encoding != Matrix::Encoding::dense) {
    fail("{}: tensor {}: expected F32, F16 or BF16", file_.name(), stored);
  }
  Tensor tensor = matrix.values;
  tensor.shape = request.shape;
  if (request.role == Role::norm_minus_one) {
    return map_floats(tensor, [](float weight) { return weight - 1; });
  }
  if (name.part == "ssm_a") {
    return map_floats(tensor, [](float rate) { return std::log(-rate); });
  }
  return tensor;
}

Matrix Weights::matrix(const MatrixRequest& request) const {
  const std::string stored = stored_name(request.name + ".weight");
  Matrix matrix = rows_of(stored, request.rows, request.columns);
  if (StoredName(stored).part != "ssm_out") return matrix;
  const std::vector<int> order =
      value_head_order(request.columns, config_.integer("linear_value_head_dim", kCounts));
  if (matrix.encoding == Matrix::Encoding::dense) {
    if (!order.empty()) matrix.values = select_columns(matrix.values, order);
  } else {
    matrix.input_order.resize(order.size());
    for (int input = 0; input < std::ssize(order); ++input)
      matrix.input_order[order[input]] = input;
  }
  return matrix;
}

ExpertMatrices Weights::experts(const ExpertsRequest& request) const {
  const std::string prefix =
      fmt::format("blk.{}.", split_layer(request.name, "model.layers.").first);
  return {gate_and_up(prefix, ".weight", request.count, request.inner, request.width),
          whole(prefix + "ffn_down_exps.weight", request.count, request.width, request.inner)};
}

std::pair<Matrix, Matrix> Weights::tables(const TablesRequest& request) const {
  const Matrix embedding = matrix({request.embedding, request.vocabulary, request.width});
  return {embedding,
          request.tied ? embedding : matrix({request.head, request.vocabulary, request.width})};
}

void Weights::finish(ModelSpec& spec) const {
  const std::string factors = "rope_freqs.weight";
  const bool gemma4 = model_type_ == "gemma4_text";  // Its factors are already in its config.
  for (Block& block : spec.blocks) {
    auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr || gemma4 || !file_.tensors().contains(factors)) continue;
    std::vector<float>& frequencies = attention->rope.frequencies;
    const std::vector<float> divisors =
        whole(factors, 1, static_cast<int>(frequencies.size()), 1).values.to_floats();
    std::ranges::transform(frequencies, divisors, frequencies.begin(), std::divides());
  }

  const int layers = config_.integer("num_hidden_layers", kCounts);
  const int writers = layers - config_.integer("num_kv_shared_layers", {0, layers}, 0);
  const bool drafts =
      file_.metadata().has(file_.metadata().text("general.architecture") + ".nextn_predict_layers");
  for (const auto& [stored, tensor] : file_.tensors()) {
    const StoredName name(stored);
    const bool spare = name.layer >= layers ? drafts
                       : name.layer >= writers
                           ? name.part.starts_with("attn_k") || name.part == "attn_v"
                           : gemma4 && stored == factors;
    if (!spare && !used_.contains(stored)) {
      fail("{}: tensor {:?} has no place in a model of this architecture and size", file_.name(),
           stored);
    }
  }
}

}  // namespace treadle::families::gguf
