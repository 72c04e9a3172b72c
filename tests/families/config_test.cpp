#include <cmath>
#include <numeric>

#include "families/checkpoint.h"
#include "format/tensor_views.h"
#include "model/inspect.h"

namespace treadle::test {
namespace {

Model model(std::string_view fields) { return make_random_model(config(fields)); }

Model benchmark_model(const char* name) {
  return open_random_model(std::filesystem::path(BENCH_MODELS) / name);
}

TEST(Config, ReadsRopeSettingsInEverySpelling) {
  const Rope expected =
      attention(
          model(R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 256})"))
          .rope;
  EXPECT_EQ(expected.frequencies[4], 0.25F);  // 256^(-8 / 64) / 2
  for (const char* fields : {
           R"("rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 2})",
           R"("rope_theta": 256, "rope_scaling": null,
              "rope_parameters": {"rope_type": "linear", "factor": 2})",
           R"("rope_theta": 9, "rope_parameters": {
              "full_attention": {"rope_type": "linear", "factor": 2, "rope_theta": 256}})",
       }) {
    EXPECT_EQ(attention(model(fields)).rope, expected) << fields;
    const std::string nested = fmt::format(R"({{"text_config": {}}})", config(fields));
    EXPECT_EQ(attention(make_random_model(nested)).rope, expected) << fields;
  }
}

TEST(Config, GivesEachLayerTypeItsRopeAndWindow) {
  const Model mixed = model(R"("model_type": "qwen3", "head_dim": 64, "num_hidden_layers": 2,
      "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5,
      "rope_parameters": {"sliding_attention": {"rope_theta": 256},
                          "full_attention": {"rope_theta": 65536}})");
  EXPECT_EQ(attention(mixed, 0).window, 5);
  EXPECT_EQ(attention(mixed, 0).rope.frequencies[4], 0.5F);
  EXPECT_EQ(attention(mixed, 1).window, 0);
  EXPECT_EQ(attention(mixed, 1).rope.frequencies[4], 0.25F);
}

TEST(Config, TellsANullWindowFromAMissingOne) {
  const auto window = [](std::string_view fields) {
    return attention(model(fmt::format(R"("num_key_value_heads": 1, {})", fields))).window;
  };
  EXPECT_EQ(window(R"("model_type": "mistral")"), 4096);
  EXPECT_EQ(window(R"("model_type": "mistral", "sliding_window": null)"), 0);
  EXPECT_EQ(window(R"("model_type": "mistral", "max_position_embeddings": 4096)"), 0);
  EXPECT_EQ(window(R"("model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0)"), 0);
}

TEST(Config, ATextConfigInheritsFromTheOuterOne) {
  const Model nested = make_random_model(
      fmt::format(R"({{"tie_word_embeddings": true, "eos_token_id": 1, "text_config": {}}})",
                  config(R"("eos_token_id": 2)")));
  EXPECT_TRUE(nested.spec.tied());
  EXPECT_THAT(nested.end_tokens, testing::ElementsAre(1, 2));
}

TEST(Config, ScalesOnlyTheFullLayersOfAnEarlyGemma3) {
  const Model gemma = make_random_model(R"({"model_type": "gemma3", "text_config": {
      "model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 6, "sliding_window": 9,
      "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}})");
  EXPECT_TRUE(gemma.spec.tied());
  EXPECT_EQ(gemma.spec.vocabulary(), 262'208);
  EXPECT_EQ(attention(gemma, 4).window, 9);
  EXPECT_FLOAT_EQ(attention(gemma, 4).rope.frequencies[64], 1e-2F);
  EXPECT_EQ(attention(gemma, 5).window, 0);
  EXPECT_FLOAT_EQ(attention(gemma, 5).rope.frequencies[64], 1e-3F / 8);
}

TEST(Config, ReadsTheHeadsOfGemma4InBothSpellings) {
  for (const char* fields :
       {R"("global_head_dim": 128, "num_global_key_value_heads": 1)",
        R"("per_layer_config": {"05": {"head_dim": 128, "num_key_value_heads": 1}})"}) {
    const Model gemma = model(fmt::format(
        R"("model_type": "gemma4_unified_text", "num_hidden_layers": 12, "attention_k_eq_v": true,
           "num_attention_heads": 4, "num_key_value_heads": 2, {})",
        fields));
    EXPECT_EQ(attention(gemma, 0).key.weight.rows, 2 * 256) << fields;
    EXPECT_EQ(attention(gemma, 5).key.weight.rows, 128) << fields;
    EXPECT_EQ(attention(gemma, 5).value.weight.values.data,
              attention(gemma, 5).key.weight.values.data);
  }
}

TEST(Config, RefusesWhatItCannotRunByName) {
  const std::pair<const char*, const char*> faults[] = {
      {R"("model_type": "mamba")", "model_type: expected one of gemma3, "},
      {R"("model_type": "qwen3_moe", "num_key_value_heads": 1)", "norm_topk_prob: expected true"},
      {R"("model_type": "qwen2", "architectures": ["Qwen2ForRewardModel"])", "architectures"},
      {R"("rope_scaling": {"rope_type": "longrope"})", "rope_scaling.rope_type"},
      {R"("rope_parameters": {"full_attention": {"type": "dynamic"}})", "dynamic"},
      {R"("rope_scaling": {"rope_type": "llama3"})", "rope_scaling.factor"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("quantization_config": {"quant_method": "hqq"})", "hqq"},
      {R"("model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"})", "fp8"},
      {R"("hidden_act": "gelu")", "gelu"},
      {R"("model_type": "gemma3_text", "hidden_activation": "relu")", "relu"},
      {R"("model_type": "gemma3_text", "attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {R"("model_type": "gemma3_text", "use_bidirectional_attention": true)", "bidirectional"},
      {R"("model_type": "gemma4_text", "use_bidirectional_attention": "all")", "bidirectional"},
      {R"("model_type": "gemma4_text", "vocab_size_per_layer_input": 3)", "per_layer_input"},
      {R"("model_type": "gemma4_text", "num_hidden_layers": 2, "num_kv_shared_layers": 1)",
       "an unshared layer of each type"},
      {R"("model_type": "qwen3_5_text", "layer_types": ["sliding_attention"])", "linear_attention"},
      {R"("model_type": "qwen3_5_text", "output_gate_type": "sigmoid")", "output_gate_type"},
      {R"("model_type": "qwen3_5_text", "linear_key_head_dim": 32)", "64 or 128, found 32"},
      {R"("model_type": "qwen3_5_text", "linear_num_value_heads": 24)", "24 value heads"},
      {R"("model_type": "qwen3_5_text", "linear_conv_kernel_dim": 9)", "8 taps, found 9"},
      {R"("model_type": "qwen3_5_text", "full_attention_interval": 1, "num_attention_heads": 999)",
       "32,768 dimensions"},
      {R"("head_dim": 80)", "head size of 64, 128, 256 or 512, found 80"},
      {R"("num_attention_heads": 128)", "head size of 64, 128, 256 or 512, found 0"},
      {R"("intermediate_size": 48)", "multiple of 32, found 48"},
      {R"("head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 2)", "3 query heads"},
      {R"("layer_types": ["linear_attention"])", "linear_attention"},
      {R"("layer_types": [])", "layer_types"},
      {R"("num_hidden_layers": 1000000000)", "num_hidden_layers"},
      {R"("hidden_size": "64")", "hidden_size: expected an integer"},
      {R"("vocab_size": null)", "vocab_size: expected an integer from 1 to 1048576, found nothing"},
      {R"("rope_theta": 1e999)", "out of range"},
      {R"("model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 3)",
       "num_experts_per_tok"},
  };
  for (const auto& [fields, message] : faults) {
    EXPECT_THAT([&] { model(fields); }, refused_with(message)) << fields;
  }
}

TEST(Spec, RefusesPartsThatDisagree) {
  ModelSpec spec = model("").spec;
  auto& block = std::get<AttentionBlock>(spec.blocks[0]);
  block.sinks = block.norm.weight;
  EXPECT_THAT([&] { validate(spec); }, refused_with("input_layernorm", "expected 1 elements"));
  block.sinks.reset();
  block.key = std::get<MlpBlock>(spec.blocks[1]).up;
  EXPECT_THAT([&] { validate(spec); }, refused_with("up_proj", "64 x 64, found 1 of 32 x 64"));
}

TEST(Spec, RefusesStateOrSideInputsThatAreNotThere) {
  const ModelSpec sound = benchmark_model("gemma-4-e4b").spec;
  ModelSpec spec = sound;
  auto& last = std::get<AttentionBlock>(spec.blocks.at(3 * 41));
  EXPECT_EQ(last.state, 23);
  last.state = 22;
  EXPECT_THAT([&] { validate(spec); }, refused_with("no earlier block of its shape"));
  spec = sound;
  spec.side_inputs.reset();
  EXPECT_THAT([&] { validate(spec); }, refused_with("no side input 0"));
}

TEST(BenchmarkModels, HaveThePublishedParameterCounts) {
  EXPECT_EQ(weight_bytes(benchmark_model("smollm2-135m").spec) / 2, 134'515'008);
  EXPECT_EQ(weight_bytes(benchmark_model("llama-3.2-1b").spec) / 2, 1'235'814'400);
  EXPECT_EQ(weight_bytes(benchmark_model("qwen3-0.6b").spec) / 2, 596'049'920);
  EXPECT_EQ(weight_bytes(benchmark_model("qwen3-8b").spec) / 2, 8'190'735'360);
  EXPECT_EQ(weight_bytes(benchmark_model("qwen3-30b-a3b").spec) / 2, 30'532'122'624);
  EXPECT_NEAR(weight_bytes(benchmark_model("gpt-oss-20b").spec), 13.76e9, 0.01e9);
  EXPECT_NEAR(weight_bytes(benchmark_model("gpt-oss-120b").spec), 65.25e9, 0.01e9);
  // These are the text models, whose norms are held in float32.
  EXPECT_NEAR(weight_bytes(benchmark_model("gemma-3-27b").spec), 2 * 27.01e9, 2 * 0.01e9);
  EXPECT_NEAR(weight_bytes(benchmark_model("gemma-4-26b-a4b").spec), 2 * 25.2e9, 2 * 0.1e9);
  EXPECT_NEAR(weight_bytes(benchmark_model("qwen3.5-35b-a3b").spec), 2 * 34.66e9, 2 * 0.01e9);
}

TEST(BenchmarkModels, GptOssAlternatesWindowsAndUsesYarn) {
  const Model gpt_oss = benchmark_model("gpt-oss-20b");
  EXPECT_EQ(attention(gpt_oss, 22).window, 128);
  EXPECT_EQ(attention(gpt_oss, 23).window, 0);
  EXPECT_NEAR(attention(gpt_oss).rope.scale, 1.34657, 1e-5);
}

std::vector<std::byte> bytes(const Tensor& tensor, size_t offset, size_t count) {
  std::vector<std::byte> bytes(count);
  tensor.data->read(offset, bytes);
  return bytes;
}

TEST(RandomTensors, GiveTheSameBytesInAnyRange) {
  const Tensor tensor = model("").spec.head.values;
  const std::vector<std::byte> whole = bytes(tensor, 0, 64);
  for (int first = 0; first < 20; ++first) {
    for (int count = 0; count < 30; ++count) {
      ASSERT_EQ(bytes(tensor, first, count), std::vector(&whole[first], &whole[first + count]));
    }
  }
}

TEST(TensorViews, InterleaveConcatenatedRowsInAnyRange) {
  constexpr size_t kRows = 50, kRowBytes = 6000;  // A matrix is longer than one run of reading.
  std::vector<Tensor> parts;
  for (const char* name : {"gate 0", "up 0", "gate 1", "up 1"}) {
    parts.push_back(random_tensors({})->get({name, {kRows, kRowBytes / 2}}));
  }
  std::vector<std::byte> whole;
  for (size_t row = 0; row < 4 * kRows; ++row) {
    const Tensor& part = parts[row / (2 * kRows) * 2 + row % 2];
    const auto values = bytes(part, row / 2 % kRows * kRowBytes, kRowBytes);
    whole.insert(whole.end(), values.begin(), values.end());
  }
  const Tensor view = interleave_halves(concatenate(parts, {2, 2 * kRows, kRowBytes / 2}));
  for (const size_t first : {0, 1, 5999, 6000, 18001, 599'999, 600'000}) {
    for (const size_t count : {size_t{1}, 2 * kRowBytes, whole.size() - first}) {
      ASSERT_TRUE(std::ranges::equal(bytes(view, first, count), std::span(&whole[first], count)));
    }
  }
  parts[2].dtype = DType::f16;
  EXPECT_THAT([&] { concatenate(parts, {}); }, refused_with("gate 1", "same type"));
}

TEST(RandomTensors, DifferByLayerAndSeed) {
  const auto query = [](uint64_t seed, int layer) {
    const Model made = make_random_model(config(R"("num_hidden_layers": 2)"), {.seed = seed});
    return attention(made, layer).query.weight.values.to_floats();
  };
  EXPECT_EQ(query(0, 0), query(0, 0));
  EXPECT_NE(query(0, 0), query(0, 1));
  EXPECT_NE(query(0, 0), query(1, 0));
}

TEST(RandomTensors, AreCentredFiniteAndOfTheSizeIntended) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    const auto source = random_tensors({RandomWeights::Scale::benchmark, dtype});
    const std::vector<float> values = source->get({"weight", {1000, 100}}).to_floats();
    EXPECT_TRUE(std::ranges::all_of(values, [](float value) { return std::isnormal(value); }));
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    EXPECT_NEAR(std::sqrt(squares / values.size()), 0.002, 0.0002);
    EXPECT_NEAR(std::reduce(values.begin(), values.end(), 0.0) / values.size(), 0, 3e-5);
  }
}

}  // namespace
}  // namespace treadle::test
