#include "model/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <variant>

#include "backend/devices.h"
#include "base/error.h"
#include "base/file.h"
#include "base/terminal.h"
#include "commands.h"
#include "families/model.h"
#include "format/hub.h"
#include "format/hub/http.h"
#include "format/json_object.h"
#include "format/safetensors.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

template <class... Arguments>
void say(std::string_view label, fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  fmt::print("{:12}{}\n", label,
             escape_controls(fmt::format(text, std::forward<Arguments>(arguments)...)));
}

std::string size_text(int64_t count) {
  const auto bytes = static_cast<double>(count);
  if (bytes >= 1e9) return fmt::format("{:.2f} GB", bytes / 1e9);
  return bytes >= 1e6 ? fmt::format("{:.1f} MB", bytes / 1e6)
                      : fmt::format("{:.1f} kB", bytes / 1e3);
}

void describe_blocks(const ModelSpec& spec) {
  int layers = 0, sliding = 0, window = 0, routed = 0, experts = 0, active = 0;
  int borrowing = 0, recurrent = 0;
  for (const Block& block : spec.blocks) {
    if (const auto* attention = std::get_if<AttentionBlock>(&block)) {
      ++layers;
      sliding += attention->window > 0 ? 1 : 0;
      window = std::max(window, attention->window);
      borrowing += attention->borrows_state ? 1 : 0;
    } else if (std::holds_alternative<DeltaNetBlock>(block)) {
      ++layers;
      ++recurrent;
    } else if (const auto* mixture = std::get_if<ExpertsBlock>(&block)) {
      ++routed;
      experts = mixture->router.weight.rows;
      active = mixture->active;
    }
  }
  say("shape", "{} layers of width {}, {} tokens in the vocabulary", layers, spec.width,
      spec.vocabulary());
  if (sliding > 0) say("", "{} of the layers see only the last {} tokens", sliding, window);
  if (borrowing > 0) say("", "{} of the layers use the cache of an earlier one", borrowing);
  if (recurrent > 0) say("", "{} of the layers keep a state of fixed size", recurrent);
  if (routed > 0) say("", "{} of the layers use {} of {} experts", routed, active, experts);
}

std::string describe_text(const fs::path& path, const Model& model, const ModelFlags& flags) {
  if (!has_tokenizer(path, model)) return "no: there is no tokenizer.json";
  const TextModel text = load_text(path, model, flags.chat_template);
  if (!text.has_chat_template()) return "no: there is no template, so it only continues text";
  const ReplyFormat& format = text.reply_format();
  const bool reasons = format.think_tags || format.calls == ReplyFormat::Calls::harmony;
  return fmt::format("yes, with {}tool calls{}", reasons ? "reasoning and " : "",
                     format.calls == ReplyFormat::Calls::none ? " only when forced" : "");
}

/// Whether the weights are in PyTorch's format, which the load rejects, rather than not downloaded.
bool has_only_pytorch_weights(const fs::path& directory) {
  return !fs::exists(directory / kShardIndexFile) &&
         (fs::exists(directory / "pytorch_model.bin") ||
          fs::exists(directory / "pytorch_model.bin.index.json"));
}

/// The model with random weights of the size that its config declares.
Model stand_in(const fs::path& folder, Quantization quantization) {
  const fs::path path = folder / "config.json";
  const JsonObject config = JsonObject::read(path);
  const bool wide = config.text("dtype", config.text("torch_dtype", "")) == "float32";
  return make_random_model(read_file(path, fs::file_size(path)),
                           {.dtype = wide ? DType::f32 : DType::bf16}, quantization);
}

void describe_fit(const Layout& layout, const ModelSpec& spec) {
  const int64_t token_bytes = layout.page_bytes / layout.page_size;
  say("cache", "{} for each token", size_text(token_bytes));
  if (layout.ring_bytes > 0)
    say("", "{} for each sequence's windows", size_text(layout.ring_bytes));
  if (layout.state_bytes > 0) {
    say("", "{} for each sequence's recurrent state", size_text(layout.state_bytes));
  }
  say("context", "{} tokens of the model's {}", layout.max_model_len, spec.max_positions);
  if (token_bytes > 0) {
    say("", "{} tokens shared by up to {} sequences", int64_t{layout.page_count} * layout.page_size,
        layout.max_sequences);
  } else {
    say("", "for each of up to {} sequences", layout.max_sequences);
  }
}

}  // namespace

int inspect(const ModelFlags& flags) {
  fs::path path =
      resolve_model(flags.model, {.revision = flags.revision, .scope = FetchScope::config});
  const Device device = resolve_device(flags.device);
  std::string_view question = "supported";
  try {
    const bool is_gguf = !fs::is_directory(path);
    if (!is_gguf) check_config(path);  // An unsupported model needs no requests for its headers.
    if (!is_gguf && !flags.random_weights) {
      path = resolve_model(flags.model, {.revision = flags.revision, .scope = FetchScope::headers});
    }
    const bool stored = is_gguf || has_weights(path) || has_only_pytorch_weights(path);
    const Model model = (stored ? open_model : stand_in)(path, flags.quantization);
    const ModelSpec& spec = model.spec;
    if (stored && !is_gguf && !flags.random_weights && !has_tokenizer(path, model)) {
      fail("{} has no tokenizer.json", path.string());
    }
    const std::string chat = describe_text(path, model, flags);
    say(question, "yes");
    describe_blocks(spec);
    say("chat", "{}", chat);
    if (!model.ignored_generation_fields.empty()) {
      say("ignored", "generation defaults {:.80?}",
          fmt::join(model.ignored_generation_fields, ", "));
    }
    say("weights", "{}, by {}", size_text(weight_bytes(spec)),
        stored ? "the files' headers" : "the config: the files are not all here");

    question = "fits";
    ExecutorOptions options = flags.executor;
    options.snapshots = flags.prefix_caching;
    const Layout layout = plan_executor(device, spec, options);
    say(question, "yes, on {}",
        device == Device::cpu   ? "the CPU"
        : device == Device::mlx ? "MLX"
                                : "the GPU");
    describe_fit(layout, spec);
  } catch (const hub::TransientError&) {
    throw;  // A network failure says nothing about the model.
  } catch (const Error& error) {
    say(question, "no: {}", error.what());
    return 1;
  }
  return 0;
}

}  // namespace treadle
