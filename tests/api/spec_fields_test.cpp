// Each field of a spec changes the output, by far more than rounding does.

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numeric>

#include "backend/devices.h"
#include "families/model.h"
#include "treadle/session.h"

namespace treadle {
namespace {

constexpr int kLength = 48;

ModelSpec spec_of(const std::string& fields) {
  return make_random_model(R"({"vocab_size": 101, "hidden_size": 64, "intermediate_size": 64,
      "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64,
      "attention_bias": true, )" +
                           fields + "}")
      .spec;
}

std::vector<float> logits(const ModelSpec& spec) {
  Session session(make_executor(Device::cpu, spec, {.max_model_len = kLength, .threads = 1}));
  std::vector<TokenId> tokens(kLength);
  std::iota(tokens.begin(), tokens.end(), 0);
  const PageId pages[] = {PageId{0}, PageId{1}, PageId{2}};
  const PackedRow row{.pages = pages, .count = kLength, .scores = true};
  session.begin(row.slot, {}, {});
  const std::vector<RowOutput> outputs = session.step({{&row, 1}, tokens, true});
  std::vector<float> all;
  for (const Prediction& each : outputs[0].predictions) {
    all.insert(all.end(), each.logits.begin(), each.logits.end());
  }
  return all;
}

template <class Block>
using Changes = std::vector<std::pair<const char*, std::function<void(Block&)>>>;

template <class Block>
void expect_each_matters(const ModelSpec& spec, int index, const Changes<Block>& changes) {
  const std::vector<float> before = logits(spec);
  for (const auto& [field, change] : changes) {
    ModelSpec changed = spec;
    if constexpr (std::is_same_v<Block, ModelSpec>) {
      change(changed);
    } else {
      change(std::get<Block>(changed.blocks[index]));
    }
    const double distance =
        std::transform_reduce(before.begin(), before.end(), logits(changed).begin(), 0.0,
                              std::plus(), [](float a, float b) { return std::abs(a - b); });
    EXPECT_GT(distance / before.size(), 0.02) << field;
  }
}

const ModelSpec kRouted = spec_of(R"("model_type": "gpt_oss", "num_local_experts": 8,
    "sliding_window": 8, "quantization_config": {"quant_method": "mxfp4"})");

TEST(SpecFields, Attention) {
  expect_each_matters<AttentionBlock>(
      kRouted, 0,
      {{"epsilon", [](auto& block) { block.norm.epsilon = 1; }},
       {"query bias", [](auto& block) { block.query.bias.reset(); }},
       {"key bias", [](auto& block) { block.key.bias.reset(); }},
       {"value bias", [](auto& block) { block.value.bias.reset(); }},
       {"output bias", [](auto& block) { block.output.bias.reset(); }},
       {"scale", [](auto& block) { block.scale *= 1.25F; }},
       {"window", [](auto& block) { ++block.window; }},
       {"sinks", [](auto& block) { block.sinks.reset(); }},
       {"frequencies", [](auto& block) { block.rope.frequencies[0] /= 2; }},
       {"rope scale", [](auto& block) { block.rope.scale = 1; }}});
}

TEST(SpecFields, QkNorm) {
  expect_each_matters<AttentionBlock>(
      spec_of(R"("model_type": "qwen3")"), 0,
      {{"qk_norm", [](auto& block) { block.qk_norm.reset(); }},
       {"query epsilon", [](auto& block) { block.qk_norm->query.epsilon = 1; }},
       {"key weight", [](auto& block) { block.qk_norm->key = block.qk_norm->query; }}});
}

TEST(SpecFields, Mlp) {
  expect_each_matters<MlpBlock>(spec_of(R"("model_type": "llama", "mlp_bias": true)"), 1,
                                {{"gate bias", [](auto& block) { block.gate.bias.reset(); }},
                                 {"up bias", [](auto& block) { block.up.bias.reset(); }},
                                 {"down bias", [](auto& block) { block.down.bias.reset(); }},
                                 {"alpha", [](auto& block) { block.activation.alpha = 2; }},
                                 {"clamp", [](auto& block) { block.activation.clamp = 1; }},
                                 {"offset", [](auto& block) { block.activation.up_offset = 1; }}});
}

TEST(SpecFields, Experts) {
  expect_each_matters<ExpertsBlock>(
      kRouted, 1,
      {{"router bias", [](auto& block) { block.router.bias.reset(); }},
       {"active", [](auto& block) { --block.active; }},
       {"gate and up bias", [](auto& block) { block.gate_up.bias.reset(); }},
       {"down bias", [](auto& block) { block.down.bias.reset(); }},
       {"alpha", [](auto& block) { block.activation.alpha = 1; }},
       {"clamp", [](auto& block) { block.activation.clamp = 1000; }},
       {"offset", [](auto& block) { block.activation.up_offset = 0; }}});
}

TEST(SpecFields, JoinsAndSideInputs) {
  const ModelSpec spec = spec_of(R"("model_type": "gemma4_text", "global_head_dim": 64,
      "hidden_size_per_layer_input": 32, "num_hidden_layers": 2, "final_logit_softcapping": 5)");
  expect_each_matters<ModelSpec>(
      spec, 0,
      {{"embedding scale", [](auto& model) { model.embedding_scale *= 1.25F; }},
       {"logit cap", [](auto& model) { model.logit_cap = 0; }},
       {"table scale", [](auto& model) { model.side_inputs->table_scale *= 1.25F; }},
       {"side norm", [](auto& model) { model.side_inputs->norm.epsilon = 100; }}});
  expect_each_matters<AttentionBlock>(
      spec, 0,
      {{"value norm", [](auto& block) { block.value_norm.reset(); }},
       {"join norm", [](auto& block) { block.join.norm.reset(); }},
       {"join scale", [](auto& block) { block.join.scale = 0.8F; }}});
  expect_each_matters<MlpBlock>(spec, 1,
                                {{"cubic", [](auto& block) { block.activation.cubic = 1; }},
                                 {"join norm", [](auto& block) { block.join.norm.reset(); }}});
  expect_each_matters<SideBlock>(spec, 2,
                                 {{"index", [](auto& block) { block.index = 1; }},
                                  {"activation", [](auto& block) { block.activation = {}; }},
                                  {"join scale", [](auto& block) { block.join.scale *= 1.25F; }}});
}

TEST(SpecFields, BorrowedState) {
  const ModelSpec spec = spec_of(R"("model_type": "gemma4_text", "global_head_dim": 64,
      "hidden_size_per_layer_input": 0, "num_hidden_layers": 3, "num_kv_shared_layers": 1,
      "layer_types": ["full_attention", "full_attention", "full_attention"])");
  expect_each_matters<AttentionBlock>(spec, 4, {{"state", [](auto& block) { block.state = 0; }}});
}

TEST(SpecFields, ExpertsBesideAnMlp) {
  expect_each_matters<ExpertsBlock>(
      spec_of(R"("model_type": "gemma4_text", "global_head_dim": 64, "enable_moe_block": true,
          "hidden_size_per_layer_input": 0, "num_experts": 8, "top_k_experts": 2,
          "moe_intermediate_size": 32)"),
      1,
      {{"router norm", [](auto& block) { block.router_norm.reset(); }},
       {"expert scales", [](auto& block) { block.expert_scales.reset(); }},
       {"routed norm", [](auto& block) { block.routed_norm.reset(); }},
       {"shared expert", [](auto& block) { block.shared.reset(); }},
       {"its norm", [](auto& block) { block.shared->norm.reset(); }},
       {"its output norm", [](auto& block) { block.shared->output_norm.reset(); }},
       {"join", [](auto& block) { block.join = {}; }}});
}

TEST(SpecFields, DeltaNetAndGates) {
  const ModelSpec spec = spec_of(R"("model_type": "qwen3_5_moe_text", "num_hidden_layers": 2,
      "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 8,
      "num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64)");
  expect_each_matters<DeltaNetBlock>(
      spec, 0,
      {{"decay", [](auto& block) { block.decay = block.strength; }},
       {"strength", [](auto& block) { block.strength = block.decay; }},
       {"decay bias", [](auto& block) { block.decay_bias = block.decay_rates; }},
       {"head norm", [](auto& block) { block.head_norm.epsilon = 1e-3F; }}});
  expect_each_matters<ExpertsBlock>(
      spec, 1, {{"shared weight", [](auto& block) { block.shared->weight.reset(); }}});
  expect_each_matters<AttentionBlock>(
      spec, 2, {{"output gate", [](auto& block) { block.output_gate.reset(); }}});
}

}  // namespace
}  // namespace treadle
