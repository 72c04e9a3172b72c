#include "families/checkpoint.h"
#include "model/inspect.h"

namespace treadle::test {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST_F(Checkpoint, ReadsTensorsFromTheirOffsets) {
  const Model model = open();
  EXPECT_FALSE(model.spec.tied());
  EXPECT_THAT(model.spec.embedding.values.to_floats(), Each(2));
  EXPECT_THAT(model.spec.head.values.to_floats(), Each(3));
  EXPECT_EQ(weight_bytes(model.spec), 2 * 64 * (2 * 10 + 3 + 4 * 64 + 3 * 32));
}

TEST_F(Checkpoint, TiesWithEitherTensorAlone) {
  write("config.json", config(R"("tie_word_embeddings": true)"));
  for (const auto& [absent, value] :
       {std::pair{"lm_head.weight", 2}, {"model.embed_tokens.weight", 3}}) {
    StoredTensors tensors = llama_tensors();
    tensors.erase(absent);
    write_weights(tensors);
    EXPECT_TRUE(open().spec.tied());
    EXPECT_THAT(open().spec.head.values.to_floats(), Each(value));
  }
}

TEST_F(Checkpoint, TiesTwoStoredTensorsOnlyIfTheyAreEqual) {
  write("config.json", config(R"("tie_word_embeddings": true)"));
  EXPECT_FALSE(open().spec.tied());
  StoredTensors tensors = llama_tensors();
  tensors["lm_head.weight"].value = 2;
  write_weights(tensors);
  EXPECT_TRUE(open().spec.tied());
}

TEST_F(Checkpoint, FindsTheDecoderUnderOtherPrefixes) {
  write("config.json", fmt::format(R"({{"model_type": "outer", "text_config": {}}})", config()));
  for (const char* prefix : {"", "model.language_model.", "model.text_model."}) {
    write_weights(llama_tensors(prefix));
    EXPECT_EQ(open().spec.final_norm.weight.name, std::string(prefix) + "norm.weight");
  }
}

class Shards : public Checkpoint {
 protected:
  Shards() {
    std::filesystem::remove(folder / "model.safetensors");
    write("a.safetensors", safetensors(llama_tensors()));
    write("b.safetensors", safetensors({{"lm_head.weight", {10, 64, 5}}}));
  }

  void place_head(std::string_view shard) const {
    std::string map;
    for (const auto& [name, stored] : llama_tensors()) {
      map += fmt::format(R"("{}": "a.safetensors",)", name);
    }
    write("model.safetensors.index.json",
          fmt::format(R"({{"weight_map": {{{} "lm_head.weight": "{}"}}}})", map, shard));
  }
};

TEST_F(Shards, TheIndexDecidesAndStrayFilesAreIgnored) {
  write("consolidated.safetensors", "rubbish");
  place_head("b.safetensors");
  EXPECT_THAT(open().spec.head.values.to_floats(), Each(5));
  place_head("a.safetensors");
  EXPECT_THAT(open().spec.head.values.to_floats(), Each(3));
}

TEST_F(Shards, AWholeWeightFileTakesPrecedenceOverTheIndex) {
  write_weights(llama_tensors());
  for (const char* shard : {"b.safetensors", "deleted.safetensors", "\"invalid JSON"}) {
    place_head(shard);
    EXPECT_THAT(open().spec.head.values.to_floats(), Each(3)) << shard;
  }
}

TEST_F(Shards, ModelSafetensorsMayBeOneOfTheShards) {
  write_weights({{"lm_head.weight", {10, 64, 7}}});
  place_head("model.safetensors");
  EXPECT_THAT(open().spec.head.values.to_floats(), Each(7));
}

TEST_F(Shards, RefusesAnIndexThatMisleads) {
  place_head("c.safetensors");
  EXPECT_THAT(opening(), refused_with("c.safetensors", "No such file"));
  write("c.safetensors", safetensors({}));
  EXPECT_THAT(opening(), refused_with("c.safetensors", "lacks tensor", "lm_head.weight"));
  place_head("../b.safetensors");
  EXPECT_THAT(opening(), refused_with("index.json", "a file beside the index"));
}

TEST_F(Checkpoint, NamesAFileCutShortAnywhere) {
  const std::string whole = safetensors(llama_tensors());
  for (const size_t length : {size_t{0}, size_t{5}, size_t{100}, whole.size() - 1}) {
    write("model.safetensors", whole.substr(0, length));
    EXPECT_THAT(opening(), refused_with("model.safetensors", "truncated")) << length;
  }
}

TEST_F(Checkpoint, NamesAFileCutShortAfterItIsOpened) {
  const Model model = open();
  std::filesystem::resize_file(folder / "model.safetensors", 100);
  EXPECT_THAT([&] { model.spec.head.values.to_floats(); },
              refused_with("model.safetensors", "truncated"));
}

TEST_F(Checkpoint, NamesAGitLfsPointer) {
  for (const char* file : {"model.safetensors", "config.json"}) {
    write(file, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n");
    EXPECT_THAT(opening(), refused_with(file, "Git LFS pointer"));
  }
}

TEST_F(Checkpoint, NamesADamagedHeader) {
  const auto entry = [](std::string_view offsets) {
    return with_length(
        fmt::format(R"({{"x": {{"dtype": "U8", "shape": [4], "data_offsets": {}}}}})", offsets));
  };
  const std::pair<std::string, const char*> faults[] = {
      {entry("[0, 4]"), "truncated"},
      {entry("[4, 0]"), "x.data_offsets"},
      {entry("[-4, 0]"), "x.data_offsets"},
      {entry("[0, 18446744073709551615]"), "x.data_offsets"},
      {entry("[0]"), "x.data_offsets"},
      {with_length("{\"x\": "), "invalid JSON"},
      {with_length("[]"), "a JSON object"},
      {with_length(std::string(100000, '[')), "nested"},
      {"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"},
  };
  for (const auto& [bytes, message] : faults) {
    write("model.safetensors", bytes);
    EXPECT_THAT(opening(), refused_with("model.safetensors", message));
  }
}

TEST_F(Checkpoint, NamesATensorThatIsWrongOrMissing) {
  const std::pair<Stored, const char*> faults[] = {
      {{11, 64}, "expected shape [10, 64] from the config, found [11, 64]"},
      {{10, 64, 1, "F8_E4M3"}, "F8_E4M3"},
      {{10, 64, 1, "F32"}, "expected 2560 bytes, found 1280"},
  };
  StoredTensors tensors = llama_tensors();
  for (const auto& [stored, message] : faults) {
    tensors["lm_head.weight"] = stored;
    write_weights(tensors);
    EXPECT_THAT(opening(), refused_with("model.safetensors", "lm_head.weight", message));
  }
  tensors.erase("lm_head.weight");
  write_weights(tensors);
  EXPECT_THAT(opening(), refused_with("model.safetensors lacks tensor lm_head.weight"));
}

TEST_F(Checkpoint, RefusesMoreLayersThanTheConfigHas) {
  StoredTensors tensors = llama_tensors();
  tensors["model.layers.1.input_layernorm.weight"] = {64};
  write_weights(tensors);
  EXPECT_THAT(opening(), refused_with("config.json", "num_hidden_layers"));
}

TEST_F(Checkpoint, RefusesAClassifier) {
  write("config.json", config(R"("architectures": ["LlamaForSequenceClassification"])"));
  EXPECT_THAT(opening(), refused_with("architectures", "LlamaForSequenceClassification"));
}

TEST_F(Checkpoint, TakesAWholeNumberWrittenAsAFraction) {
  write("generation_config.json", R"({"top_k": 50.0})");
  EXPECT_EQ(open().default_sampling.top_k, 50);
  write("generation_config.json", R"({"top_k": 50.5})");
  EXPECT_THAT(opening(), refused_with("top_k"));
}

TEST_F(Checkpoint, ChecksAConfigWithoutWeights) {
  std::filesystem::remove(folder / "model.safetensors");
  EXPECT_NO_THROW(check_config(folder));
  EXPECT_THAT(opening(), refused_with("has no weights"));
  write("config.json", config(R"("model_type": "mamba")"));
  EXPECT_THAT([&] { check_config(folder); }, refused_with("config.json", "mamba"));
  EXPECT_THAT(opening(), refused_with("config.json", "mamba"));
}

TEST_F(Checkpoint, ReadsAConfigWithAByteOrderMark) {
  write("config.json", "\xef\xbb\xbf" + config() + "\r\n");
  EXPECT_EQ(open().spec.width, 64);
}

TEST_F(Checkpoint, JoinsTheEndTokensOfBothConfigs) {
  write("config.json", config(R"("eos_token_id": 7)"));
  EXPECT_THAT(open().end_tokens, ElementsAre(7));
  write("generation_config.json", R"({"eos_token_id": [9, 7, 2, -1, 10]})");
  EXPECT_THAT(open().end_tokens, ElementsAre(2, 7, 9));
  write("config.json", config(R"("eos_token_id": [3, 4])"));
  write("generation_config.json", R"({"eos_token_id": 1})");
  EXPECT_THAT(open().end_tokens, ElementsAre(1, 3, 4));
}

TEST_F(Checkpoint, TakesSamplingDefaultsFromTheGenerationConfig) {
  EXPECT_EQ(open().default_sampling.temperature, 1);
  write("generation_config.json", R"({"temperature": 0.5, "top_k": 20, "top_p": 0.75,
                                      "min_p": null, "repetition_penalty": 1.25})");
  const SamplingParams params = open().default_sampling;
  EXPECT_EQ(std::tuple(params.temperature, params.top_k, params.top_p, params.min_p,
                       params.repetition_penalty),
            std::tuple(0.5F, 20, 0.75F, 0.0F, 1.25F));
  write("generation_config.json", R"({"do_sample": false, "temperature": 0.5})");
  EXPECT_EQ(open().default_sampling.temperature, 0);
  write("generation_config.json", R"({"top_p": 3})");
  EXPECT_THAT(opening(), refused_with("generation_config.json: top_p", "found 3"));
}

}  // namespace
}  // namespace treadle::test
