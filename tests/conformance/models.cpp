#include "conformance/models.h"

#include <algorithm>

#include "families/model.h"

namespace treadle::conformance {

ModelSpec TestModel::spec() const {
  return make_random_model("{" + config + R"(, "max_position_embeddings": 4096})", {.dtype = dtype})
      .spec;
}

ExecutorOptions TestModel::options() const {
  return {.max_model_len = length,
          .max_sequences = 304,
          .max_step_tokens = 1152,
          .kv_cache_bytes = int64_t{512} << 20,
          .kv_type = kv_type};
}

const std::vector<TestModel>& test_models() {
  static const std::vector<TestModel> models = {
      {"llama_ratio3_tied", R"("model_type": "llama", "num_hidden_layers": 2, "vocab_size": 1001,
        "hidden_size": 96, "intermediate_size": 224, "tie_word_embeddings": true,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64)"},
      {"llama_ratio1_f16_biases", R"("model_type": "llama", "num_hidden_layers": 2,
        "vocab_size": 257, "hidden_size": 160, "intermediate_size": 96, "attention_bias": true,
        "mlp_bias": true, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128)",
       DType::f16},
      {"qwen3_ratio7_f32_window64", R"("model_type": "qwen3", "num_hidden_layers": 2,
        "vocab_size": 515, "hidden_size": 96, "intermediate_size": 160,
        "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 128,
        "use_sliding_window": true, "sliding_window": 64, "max_window_layers": 1)",
       DType::f32},
      {"qwen3_ratio2_fp8_cache", R"("model_type": "qwen3", "num_hidden_layers": 2,
        "vocab_size": 300, "hidden_size": 128, "intermediate_size": 256,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128)",
       DType::bf16, KvType::fp8},
      {"gpt_oss_ratio8_mxfp4_40_experts", R"("model_type": "gpt_oss", "num_hidden_layers": 2,
        "vocab_size": 777, "hidden_size": 160, "intermediate_size": 96, "num_local_experts": 40,
        "num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": 128,
        "quantization_config": {"quant_method": "mxfp4"})"},
      {"gpt_oss_ratio20_bf16_3_experts", R"("model_type": "gpt_oss", "num_hidden_layers": 2,
        "vocab_size": 131, "hidden_size": 96, "intermediate_size": 160, "num_local_experts": 3,
        "num_experts_per_tok": 2, "num_attention_heads": 20, "num_key_value_heads": 1,
        "sliding_window": 5)"},
      {"gpt_oss_ratio2_fp8_cache", R"("model_type": "gpt_oss", "num_hidden_layers": 3,
        "vocab_size": 200, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 8,
        "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 64,
        "quantization_config": {"quant_method": "mxfp4"})",
       DType::bf16, KvType::fp8},
      {"mistral_with_no_pages", R"("model_type": "mistral", "num_hidden_layers": 2,
        "vocab_size": 150, "hidden_size": 96, "intermediate_size": 64, "sliding_window": 40,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128)"},
      {"qwen3_moe_8_of_128_experts", R"("model_type": "qwen3_moe", "num_hidden_layers": 2,
        "vocab_size": 150, "hidden_size": 64, "intermediate_size": 64, "mlp_only_layers": [0],
        "moe_intermediate_size": 32, "num_experts": 128, "norm_topk_prob": true,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128)"},
      {"gemma3_head128", R"("model_type": "gemma3_text", "num_hidden_layers": 2, "vocab_size": 203,
        "hidden_size": 160, "intermediate_size": 224, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 128, "query_pre_attn_scalar": 168,
        "sliding_window": 48, "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8})"},
      // The last two layers borrow the keys and values of the two before them.
      {"gemma4_side_inputs_borrowed_state", R"("model_type": "gemma4_text", "vocab_size": 141,
        "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention",
                        "sliding_attention", "full_attention"],
        "hidden_size": 96, "intermediate_size": 64, "hidden_size_per_layer_input": 32,
        "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 40,
        "final_logit_softcapping": 5)"},
      {"gemma4_experts_keys_as_values", R"("model_type": "gemma4_text", "num_hidden_layers": 2,
        "vocab_size": 141, "hidden_size": 96, "intermediate_size": 160,
        "hidden_size_per_layer_input": 0, "enable_moe_block": true, "num_experts": 12,
        "top_k_experts": 3, "moe_intermediate_size": 96, "num_attention_heads": 4,
        "num_key_value_heads": 2, "attention_k_eq_v": true, "num_global_key_value_heads": 1,
        "sliding_window": 70, "final_logit_softcapping": 30)"},
      {"qwen3_5_ratio3", R"("model_type": "qwen3_5_text", "num_hidden_layers": 3, "vocab_size": 177,
        "hidden_size": 96, "intermediate_size": 160, "full_attention_interval": 2,
        "num_attention_heads": 3, "num_key_value_heads": 1, "linear_num_key_heads": 1,
        "linear_num_value_heads": 3)"},
      {"qwen3_5_moe_shared_expert", R"("model_type": "qwen3_5_moe_text", "num_hidden_layers": 2,
        "vocab_size": 177, "hidden_size": 160, "full_attention_interval": 2, "num_experts": 200,
        "num_experts_per_tok": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
        "num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4)"},
      // Deep sums, which a back end may split.
      {"gpt_oss_wide", R"("model_type": "gpt_oss", "num_hidden_layers": 2, "vocab_size": 99,
        "hidden_size": 1056, "intermediate_size": 288, "num_local_experts": 5,
        "num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
        "sliding_window": 128, "quantization_config": {"quant_method": "mxfp4"})"},
      {"llama_wide_mlp", R"("model_type": "llama", "num_hidden_layers": 2, "vocab_size": 2050,
        "hidden_size": 160, "intermediate_size": 2080,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64)"},
      {"gpt_oss_long", R"("model_type": "gpt_oss", "num_hidden_layers": 3, "vocab_size": 65,
        "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4,
        "num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 300,
        "quantization_config": {"quant_method": "mxfp4"})",
       DType::bf16, KvType::bf16, 3300},
  };
  return models;
}

const TestModel& test_model(std::string_view name) {
  return *std::ranges::find(test_models(), name, &TestModel::name);
}

int window_of(const ModelSpec& spec) {
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention != nullptr && attention->window > 0) return attention->window;
  }
  return 0;
}

}  // namespace treadle::conformance
