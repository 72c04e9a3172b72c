#pragma once

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "base/error.h"
#include "families/model.h"

namespace treadle::test {

/// A one-layer config. Of a repeated field the last counts, so `fields` may replace any.
inline std::string config(std::string_view fields = "") {
  return fmt::format(R"({{"model_type": "llama", "vocab_size": 10, "hidden_size": 64,
      "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1{}{}}})",
                     fields.empty() ? "" : ",", fields);
}

inline const AttentionBlock& attention(const Model& model, int layer = 0) {
  return std::get<AttentionBlock>(model.spec.blocks.at(2 * layer));
}

template <class... Parts>
auto refused_with(const Parts&... parts) {
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(parts)...));
}

/// A matrix, or with no columns a vector, that holds one BF16 value throughout.
struct Stored {
  int rows = 0;
  int columns = 0;
  float value = 1;
  std::string dtype = "BF16";
};

using StoredTensors = std::map<std::string, Stored>;

/// What `config()` needs.
inline StoredTensors llama_tensors(const std::string& prefix = "model.") {
  StoredTensors tensors{{prefix + "embed_tokens.weight", {10, 64, 2}},
                        {"lm_head.weight", {10, 64, 3}},
                        {prefix + "norm.weight", {64}}};
  const StoredTensors layer{
      {"input_layernorm", {64}},      {"post_attention_layernorm", {64}},
      {"self_attn.q_proj", {64, 64}}, {"self_attn.k_proj", {64, 64}},
      {"self_attn.v_proj", {64, 64}}, {"self_attn.o_proj", {64, 64}},
      {"mlp.gate_proj", {32, 64}},    {"mlp.up_proj", {32, 64}},
      {"mlp.down_proj", {64, 32}},
  };
  for (const auto& [name, stored] : layer) {
    tensors[fmt::format("{}layers.0.{}.weight", prefix, name)] = stored;
  }
  return tensors;
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string with_length(const std::string& header) {
  return bytes_of<uint64_t>(header.size()) + header;
}

inline std::string safetensors(const StoredTensors& tensors) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, stored] : tensors) {
    const size_t begin = data.size();
    for (int i = 0; i < stored.rows * std::max(stored.columns, 1); ++i) {
      data += bytes_of(Bf16::from(stored.value));
    }
    header += fmt::format(R"(, "{}": {{"dtype": "{}", "shape": [{}{}], "data_offsets": [{}, {}]}})",
                          name, stored.dtype, stored.rows,
                          stored.columns == 0 ? "" : fmt::format(", {}", stored.columns), begin,
                          data.size());
  }
  return with_length(header + "}") + data;
}

/// Starts each test with a sound checkpoint in a folder of its own.
class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    std::filesystem::create_directories(folder);
    write("config.json", config());
    write_weights(llama_tensors());
  }
  ~Checkpoint() override { std::filesystem::remove_all(folder); }

  void write(const std::string& name, const std::string& bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
  }
  void write_weights(const StoredTensors& tensors) const {
    write("model.safetensors", safetensors(tensors));
  }
  Model open() const { return open_model(folder); }
  auto opening() const {
    return [this] { open(); };
  }

  const std::filesystem::path folder = testing::TempDir() + fmt::format("checkpoint-{}", getpid());
};

}  // namespace treadle::test
