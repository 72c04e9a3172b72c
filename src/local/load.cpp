#include "local/load.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <future>
#include <ranges>
#include <utility>

#include "backend/devices.h"
#include "base/error.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/terminal.h"
#include "families/matrices.h"
#include "families/model.h"
#include "format/hub.h"
#include "local/synthetic_tokenizer.h"
#include "model/inspect.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

struct Checkpoint {
  Model model;
  TextModel text;
};

Checkpoint open_checkpoint(const fs::path& path, const ModelFlags& flags) {
  Model model = flags.random_weights ? open_random_model(path, flags.quantization)
                                     : open_model(path, flags.quantization);
  const bool made_up =
      (flags.random_weights || !fs::is_directory(path)) && !has_tokenizer(path, model);
  TextModel text = made_up
                       ? TextModel(synthetic_tokenizer(model.spec.vocabulary()),
                                   ChatTemplate::load(path, flags.chat_template), model.end_tokens)
                       : load_text(path, model, flags.chat_template);
  if (flags.needs_chat_template && !text.has_chat_template()) {
    fail("{} has no chat template; `treadle generate` continues plain text", path.string());
  }
  return {std::move(model), std::move(text)};
}

Checkpoint fetch_checkpoint(const std::string& name, const std::string& revision,
                            const ModelFlags& flags, const std::shared_future<Device>& device) {
  // Refuses before the download what would be refused after it.
  const auto check_without_weights = [&](const fs::path& path, uint64_t /*weight_bytes*/) {
    const int64_t bytes = weight_bytes(open_checkpoint(path, flags).model.spec);
    if (const int64_t room = available_memory(); device.get() != Device::cuda && bytes > room) {
      fail("{} needs {:.1f} GB for its weights, but only {:.1f} GB of memory is available", name,
           1e-9 * static_cast<double>(bytes), 1e-9 * static_cast<double>(room));
    }
  };
  const fs::path path =
      resolve_model(name, {.revision = revision,
                           .scope = flags.random_weights ? FetchScope::config : FetchScope::weights,
                           .before_weights = check_without_weights});
  if (flags.random_weights && !fs::is_directory(path)) {
    fail("{}: random weights need a folder with a config.json, not a GGUF file", name);
  }
  Checkpoint checkpoint = open_checkpoint(path, flags);
  if (!flags.random_weights && !has_tokenizer(path, checkpoint.model)) {
    spdlog::warn("{} has no vocabulary, so its text is made up: use it for timing", path.string());
  }
  return checkpoint;
}

void require_same_tokenizer(const Tokenizer& target, const Tokenizer& draft) {
  constexpr std::string_view kRule = "the draft model must have the model's tokenizer";
  if (draft.size() != target.size()) {
    fail("{}, but has {} tokens and not {}", kRule, draft.size(), target.size());
  }
  for (const TokenId token : std::views::iota(0, target.size())) {
    if (draft.bytes(token) != target.bytes(token)) fail("{}, but token {} differs", kRule, token);
  }
}

/// The sizes of a family pad one vocabulary differently. A draft is only a guess, so rows that are
/// added may hold anything.
void resize_vocabulary(ModelSpec& draft, int count) {
  if (draft.vocabulary() == count) return;
  std::vector<int> rows(count);
  for (int row = 0; row < count; ++row) rows[row] = std::min(row, draft.vocabulary() - 1);
  const bool tied = draft.tied();
  draft.head = families::select_rows(draft.head, rows);
  draft.embedding = tied ? draft.head : families::select_rows(draft.embedding, rows);
  if (auto& side = draft.side_inputs) side->table = families::select_rows(side->table, rows);
}

void announce(const Executor& executor, std::chrono::duration<double> elapsed) {
  const Layout& layout = executor.layout();
  const int64_t bytes =
      layout.page_stride() * layout.page_count + layout.slot_bytes() * layout.slot_count;
  print_diagnostic(
      fmt::format("Using {}; loaded in {:.2f} s", executor.description(), elapsed.count()));
  print_diagnostic(
      fmt::format("The cache holds {} tokens ({:.2f} GiB) for up to {} {} of up to {} tokens",
                  int64_t{layout.page_count} * layout.page_size,
                  static_cast<double>(bytes) / (1 << 30), layout.max_sequences,
                  layout.max_sequences == 1 ? "sequence" : "sequences", layout.max_model_len));
}

}  // namespace

bool has_tokenizer(const fs::path& path, const Model& model) {
  return model.text || fs::exists(path / "tokenizer.json");
}

TextModel load_text(const fs::path& path, const Model& model, const fs::path& chat_template) {
  if (!model.text) {
    return {Tokenizer::load(path / "tokenizer.json"), ChatTemplate::load(path, chat_template),
            model.end_tokens};
  }
  const auto& [tokenizer_json, source, bos, eos] = *model.text;
  const auto tokenizer = [&] {
    try {
      return Tokenizer::parse(tokenizer_json);
    } catch (const Error& error) {
      fail("{}: its vocabulary: {}", path.string(), error.what());
    }
  };
  constexpr size_t kMaxTemplateBytes = size_t{16} << 20;
  return {tokenizer(),
          chat_template.empty() ? ChatTemplate::parse(source, bos, eos, path)
                                : ChatTemplate::parse(read_file(chat_template, kMaxTemplateBytes),
                                                      bos, eos, chat_template),
          model.end_tokens};
}

LoadedModel load_model(const ModelFlags& flags) {
  const auto began = std::chrono::steady_clock::now();
  // Starting a GPU takes about as long as reading a large tokenizer, so the two overlap.
  const auto starting_device = std::async(std::launch::async, resolve_device, flags.device).share();
  Checkpoint target = fetch_checkpoint(flags.model, flags.revision, flags, starting_device);
  if (const auto& fields = target.model.ignored_generation_fields; !fields.empty()) {
    spdlog::warn("These generation defaults of {} are not supported, and are ignored: {:.80?}",
                 flags.model, fmt::join(fields, ", "));
  }
  std::optional<Checkpoint> draft;
  if (!flags.draft_model.empty()) {
    draft.emplace(fetch_checkpoint(flags.draft_model, "main", flags, starting_device));
    require_same_tokenizer(target.text.tokenizer(), draft->text.tokenizer());
    resize_vocabulary(draft->model.spec, target.model.spec.vocabulary());
  }
  const Device device = starting_device.get();

  const ModelSpec& spec = target.model.spec;
  ExecutorOptions options = flags.executor;
  options.token_count = std::min(target.text.tokenizer().size(), spec.vocabulary());
  std::erase_if(target.model.default_sampling.logit_bias,
                [&](const auto& bias) { return bias.first >= options.token_count; });
  options.snapshots = flags.prefix_caching;
  std::unique_ptr<Executor> draft_executor;
  if (draft) {
    draft_executor = make_executor(device, draft->model.spec, draft_executor_options(options));
  }
  std::unique_ptr<Executor> executor = make_executor(device, spec, options);
  announce(*executor, std::chrono::steady_clock::now() - began);

  return {.device = device,
          .text = std::move(target.text),
          .default_sampling = target.model.default_sampling,
          .engine_options = {.prefix_caching = flags.prefix_caching,
                             .lookup_speculation = flags.lookup_speculation,
                             .draft_costs = estimate_draft_costs(
                                 device, spec, draft ? &draft->model.spec : nullptr)},
          .executor = std::move(executor),
          .draft_executor = std::move(draft_executor)};
}

Pipeline start_pipeline(LoadedModel model) {
  return {std::move(model.text), std::move(model.default_sampling),
          Engine(std::move(model.executor), model.engine_options, std::move(model.draft_executor))};
}

}  // namespace treadle
