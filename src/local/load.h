#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/pipeline.h"
#include "treadle/quantization.h"

namespace treadle {

/// The flags that every command shares.
struct ModelFlags {
  std::string model;
  std::string draft_model;
  std::string chat_template;  ///< A file, in place of the checkpoint's own.
  std::string revision = "main";
  Device device = Device::automatic;
  Quantization quantization = Quantization::none;
  ExecutorOptions executor;
  bool prefix_caching = true;
  bool lookup_speculation = true;
  bool random_weights = false;
  bool needs_chat_template = false;
};

/// A model on its device, before an engine takes it over.
struct LoadedModel {
  Device device = Device::cpu;
  TextModel text;
  SamplingParams default_sampling;
  EngineOptions engine_options;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<Executor> draft_executor;
};

struct Model;

bool has_tokenizer(const std::filesystem::path& path, const Model& model);

/// The tokenizer and template of the checkpoint at `path`. `chat_template` is as in `ModelFlags`.
TextModel load_text(const std::filesystem::path& path, const Model& model,
                    const std::filesystem::path& chat_template);

/// Finds or downloads the model, loads it, and says on stderr where it runs and what its cache
/// holds. Whatever is wrong with the checkpoint is found before its weights are read.
LoadedModel load_model(const ModelFlags& flags);

Pipeline start_pipeline(LoadedModel model);

}  // namespace treadle
