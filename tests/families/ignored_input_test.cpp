// Nothing in a checkpoint that would change the output is silently ignored.

#include "families/checkpoint.h"

namespace treadle::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

class ExtraTensor : public Checkpoint {
 protected:
  void write_with_extra(const std::string& name, float value = 1,
                        const std::string& decoder_prefix = "model.") const {
    StoredTensors tensors = llama_tensors(decoder_prefix);
    tensors[name] = {64, 0, value};
    write_weights(tensors);
  }
};

TEST_F(ExtraTensor, IsRejectedByName) {
  for (const char* name :
       {"lm_head.bias", "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight", "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.weight_zero_point", "model.layers.0.mlp.up_proj.qzeros",
        "model.layers.0.mlp.up_proj.lora_A.weight", "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.visual.weight", "model.norm.bias", "unknown.weight"}) {
    write_with_extra(name);
    EXPECT_THAT(opening(), refused_with(folder.string(), "does not use 1 of", name));
  }
}

TEST_F(ExtraTensor, IsAcceptedIfItCannotChangeTheOutput) {
  for (const char* name :
       {"model.position_ids", "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached", "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.v_proj.v_scale", "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.0.mlp.up_proj.weight_shape", "visual.blocks.0.attn.qkv.weight",
        "model.visual.merger.norm.weight", "mtp.layers.0.mlp.up_proj.weight",
        "v_head.summary.bias"}) {
    write_with_extra(name);
    EXPECT_NO_THROW(open()) << name;
  }
}

TEST_F(ExtraTensor, AZeroBiasOrZeroPointIsAccepted) {
  for (const char* name :
       {"model.layers.0.self_attn.o_proj.bias", "model.layers.0.mlp.up_proj.weight_zero_point"}) {
    write_with_extra(name, 0);
    EXPECT_NO_THROW(open()) << name;
  }
}

TEST_F(ExtraTensor, BesideANestedDecoderOnlyTheHeadIsChecked) {
  const std::string prefix = "model.language_model.";
  write_with_extra("model.any_encoder.weight", 1, prefix);
  EXPECT_NO_THROW(open());
  for (const char* name : {"lm_head.bias", "model.language_model.norm.bias"}) {
    write_with_extra(name, 1, prefix);
    EXPECT_THAT(opening(), refused_with(name));
  }
}

TEST_F(ExtraTensor, AnAdapterOfANestedDecoderIsRejected) {
  for (const char* prefix : {"language_model.model.", "model.language_model."}) {
    for (const char* name :
         {"base_model.model.language_model.model.layers.0.self_attn.q_proj.lora_A.weight",
          "base_model.model.model.layers.0.self_attn.k_proj.ia3_l",
          "model.layers.0.mlp.up_proj.lora_b"}) {
      write_with_extra(name, 1, prefix);
      EXPECT_THAT(opening(), refused_with("does not use 1 of", name));
    }
    write_with_extra("base_model.model.vision_tower.q_proj.lora_A.weight", 1, prefix);
    EXPECT_NO_THROW(open());
  }
}

TEST_F(Checkpoint, ANestedDecoderHasItsHeadUnderEitherName) {
  write("config.json", config(R"("tie_word_embeddings": true)"));
  for (const std::string prefix : {"language_model.model.", "model.language_model."}) {
    for (const char* head_name : {"lm_head.weight", "language_model.lm_head.weight"}) {
      StoredTensors tensors = llama_tensors(prefix);
      tensors.erase("lm_head.weight");
      tensors[head_name] = tensors.at(prefix + "embed_tokens.weight");
      write_weights(tensors);
      EXPECT_TRUE(open().spec.tied()) << prefix << head_name;
      ++tensors[head_name].value;
      write_weights(tensors);
      EXPECT_FALSE(open().spec.tied()) << prefix << head_name;
    }
  }
}

TEST_F(Checkpoint, RejectsAPeftAdapter) {
  write("adapter_config.json", R"({"peft_type": "LORA"})");
  EXPECT_THAT(opening(), refused_with("adapter_config.json", "merge_and_unload"));
  std::filesystem::remove(folder / "config.json");
  EXPECT_THAT(opening(), refused_with("adapter_config.json"));
}

TEST_F(Checkpoint, RejectsModelOptWeightsFromTheConfigFilesAlone) {
  for (const char* algorithm : {"FP8", "NVFP4"}) {
    write("hf_quant_config.json",
          fmt::format(R"({{"quantization": {{"quant_algo": "{}"}}}})", algorithm));
    EXPECT_THAT([&] { check_config(folder); },
                refused_with("hf_quant_config.json", "ModelOpt", algorithm));
  }
  write("hf_quant_config.json",
        R"({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}})");
  EXPECT_NO_THROW(open());
}

TEST_F(Checkpoint, AppliesPenaltiesAndTokenBiasesFromTheGenerationConfig) {
  write("generation_config.json", R"({
      "presence_penalty": 1.5, "frequency_penalty": -0.5, "eos_token_id": 9, "min_new_tokens": 3,
      "sequence_bias": [[[1], 2.5], [[2], 1], [[5], -1e9]], "bad_words_ids": [[2], [9]],
      "suppress_tokens": [2, 4]})");
  const Model model = open();
  EXPECT_EQ(model.default_sampling.presence_penalty, 1.5F);
  EXPECT_EQ(model.default_sampling.frequency_penalty, -0.5F);
  EXPECT_EQ(model.default_sampling.min_tokens, 3);
  EXPECT_THAT(model.default_sampling.logit_bias,
              ElementsAre(Pair(1, 2.5F), Pair(2, -100), Pair(4, -100), Pair(5, -100)));
  EXPECT_THAT(model.ignored_generation_fields, IsEmpty());
}

TEST_F(Checkpoint, ListsTheGenerationDefaultsThatItCannotApply) {
  write("generation_config.json", R"({
      "bad_words_ids": [[1, 2]], "max_new_tokens": 64, "no_repeat_ngram_size": 3, "typical_p": 0.5,
      "num_beams": 1, "length_penalty": 1.0, "min_length": 0, "early_stopping": false,
      "stop_strings": [], "forced_eos_token_id": null, "pad_token_id": 2,
      "transformers_version": "5.0.0"})");
  EXPECT_THAT(open().ignored_generation_fields,
              ElementsAre("bad_words_ids (multi-token entries)", "max_new_tokens",
                          "no_repeat_ngram_size", "typical_p"));
}

TEST_F(Checkpoint, IgnoresGenerationDefaultsThatAreOutOfRange) {
  std::string bad_words = "[0]";
  for (int id = 1; id < 1100; ++id) bad_words += fmt::format(", [{}]", id);
  write("generation_config.json", fmt::format(R"({{
      "presence_penalty": 2.5, "frequency_penalty": "1", "min_new_tokens": -1,
      "bad_words_ids": [{}], "sequence_bias": [[[1], 2]], "suppress_tokens": [4]}})",
                                              bad_words));
  const Model model = open();
  EXPECT_EQ(model.default_sampling.presence_penalty, 0);
  EXPECT_EQ(model.default_sampling.frequency_penalty, 0);
  EXPECT_EQ(model.default_sampling.min_tokens, 0);
  EXPECT_THAT(model.default_sampling.logit_bias, ElementsAre(Pair(1, 2), Pair(4, -100)));
  EXPECT_THAT(
      model.ignored_generation_fields,
      ElementsAre("presence_penalty (not from -2 to 2)", "frequency_penalty (not from -2 to 2)",
                  "min_new_tokens (not from 0 to 2147483647)",
                  "bad_words_ids (over 1024 biased tokens)"));
}

}  // namespace
}  // namespace treadle::test
