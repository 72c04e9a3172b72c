#include "families/storage/unused_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <variant>

#include "base/error.h"

namespace treadle::families {
namespace {

/// Modules that no text logit depends on.
constexpr auto kAuxiliaryModules = std::to_array<std::string_view>(
    {// Vision and audio encoders, and their projections.
     "audio_tower", "embed_audio", "embed_vision", "image_newline", "mm_projector",
     "multi_modal_projector", "vision_model", "vision_tower", "visual",
     // Heads for speculative decoding, and value heads from reinforcement learning.
     "medusa_head", "mtp", "mtp_layers", "score", "v_head", "value_head"});

constexpr auto kHarmlessSuffixes = std::to_array<std::string_view>(
    {// Buffers that are computed from the config, and training state.
     "inv_freq", ".cos_cached", ".sin_cached", "position_ids", "._extra_state",
     // Quantisation parameters of activations and of the KV cache, which stay in floating point.
     "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale",
     ".act_scale", ".output_scale", ".output_zero_point", ".kv_scale", ".q_scale", ".k_scale",
     ".v_scale", ".prob_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point",
     // The shape of a packed matrix or expert stack, which the config also gives.
     ".weight_shape", "_proj_shape"});

bool is_all_zero(const Tensor& tensor) {
  constexpr size_t kChunkBytes = size_t{256} << 10;
  std::vector<std::byte> chunk;
  for (size_t offset = 0; offset < tensor.byte_count(); offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, tensor.byte_count() - offset));
    tensor.data->read(offset, chunk);
    if (std::ranges::any_of(chunk, [](std::byte byte) { return byte != std::byte{}; }))
      return false;
  }
  return true;
}

/// The key and value modules of the layers that read another layer's KV cache.
std::set<std::string> list_shared_kv_modules(const ModelSpec& spec, const std::string& prefix) {
  std::set<std::string> modules;
  int layer = 0;
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention != nullptr && attention->borrows_state) {
      for (const char* module : {"k_proj", "v_proj", "k_norm", "v_norm"}) {
        modules.insert(fmt::format("{}layers.{}.self_attn.{}", prefix, layer, module));
      }
    }
    if (attention != nullptr || std::holds_alternative<DeltaNetBlock>(block)) ++layer;
  }
  return modules;
}

bool is_auxiliary_module(std::string_view name) {
  return std::ranges::contains(kAuxiliaryModules, name);
}

bool is_outside_text_model(std::string_view name, std::string_view decoder_prefix) {
  // A multimodal checkpoint nests its decoder, and gives the other modules arbitrary names.
  const bool is_nested = std::ranges::count(decoder_prefix, '.') > 1;
  if (is_nested && !name.starts_with(decoder_prefix)) {
    for (const auto module : std::views::split(name, '.')) {
      if (is_auxiliary_module(std::string_view(module))) return true;
    }
    // PEFT prefixes an adapter's tensors with `base_model.`; other tools use other prefixes.
    const bool is_adapter =
        name.starts_with("base_model.") || name.contains(decoder_prefix) || name.contains("lora_");
    return !is_adapter && !name.contains("lm_head.");
  }
  if (name.starts_with(decoder_prefix)) name.remove_prefix(decoder_prefix.size());
  return is_auxiliary_module(name.substr(0, name.find('.')));
}

/// Whether `tensor`, an unused parameter of `module`, leaves the module's output unchanged.
bool is_neutral_parameter(const Tensor& tensor, const std::string& module,
                          const TensorSource& tensors) {
  // Unused only if the config declares symmetric quantisation.
  if (tensor.name.ends_with(".qzeros")) return tensors.stores(module + ".qweight");
  // AutoGPTQ stores a zero bias for each module that has none. The values are checked once they
  // have been downloaded.
  return (tensor.name.ends_with(".bias") || tensor.name.ends_with(".weight_zero_point")) &&
         (!tensors.has_data() || is_all_zero(tensor));
}

}  // namespace

void reject_unused_tensors(const TensorSource& tensors, const ModelSpec& spec,
                           const std::string& decoder_prefix, const std::string& origin) {
  const std::set<std::string> shared_kv_modules = list_shared_kv_modules(spec, decoder_prefix);
  std::vector<Tensor> unused = tensors.list_unused_tensors();
  std::erase_if(unused, [&](const Tensor& tensor) {
    const std::string& name = tensor.name;
    const std::string module = name.substr(0, name.rfind('.'));
    const auto is_suffix = [&](std::string_view suffix) { return name.ends_with(suffix); };
    return is_outside_text_model(name, decoder_prefix) || shared_kv_modules.contains(module) ||
           std::ranges::any_of(kHarmlessSuffixes, is_suffix) ||
           is_neutral_parameter(tensor, module, tensors);
  });
  if (unused.empty()) return;
  constexpr size_t kMaxListedNames = 3;
  const auto names =
      unused | std::views::take(kMaxListedNames) | std::views::transform(&Tensor::name);
  fail(
      "{}: the model that config.json describes does not use {} of the stored tensors, and "
      "ignoring them could change its output: {:.200?}{}",
      origin, unused.size(), fmt::join(names, ", "),
      unused.size() > kMaxListedNames ? ", ..." : "");
}

}  // namespace treadle::families
