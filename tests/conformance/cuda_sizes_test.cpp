// The same bits in any step, at sizes that the parameterised tests do not have.

#include <numeric>

#include "conformance/devices.h"
#include "conformance/driver.h"
#include "families/model.h"

namespace treadle::conformance {
namespace {

using Sizes = std::initializer_list<int>;

void expect_the_same_bits(const std::string& config, Sizes chunks, int decodes) {
  if (const auto reason = why_absent(Device::cuda)) GTEST_SKIP() << *reason;
  const int length = std::reduce(chunks.begin(), chunks.end(), decodes);
  const ModelSpec spec = make_random_model("{" + config + R"(, "num_hidden_layers": 2,
      "vocab_size": 200, "max_position_embeddings": 4096})")
                             .spec;
  const auto executor = make_executor(
      Device::cuda, spec,
      {.max_sequences = length, .max_step_tokens = length, .kv_cache_bytes = int64_t{4} << 30});
  Driver driver(*executor);
  const Tokens tokens = random_tokens(length, spec.vocabulary(), 0);
  const Logits whole = driver.run_alone(tokens);

  Sequence& sequence = driver.open(tokens);
  for (const int size : chunks) {
    sequence.logits.clear();
    driver.step({{&sequence, size}});
    ASSERT_TRUE(same_bits(sequence.logits, whole)) << "a chunk of " << size;
  }
  while (sequence.left() > 0) driver.step({{&sequence, 1}});
  EXPECT_TRUE(same_bits(sequence.logits, whole));
}

// Real models' matrices get other kernels than small ones, and go round their rings many times.
const Sizes kManySizes = {1100, 1, 2, 4, 8, 16, 24, 64, 128, 256, 1, 8, 512};

TEST(CudaAtFullWidth, RoutedExpertsGiveTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880,
      "num_local_experts": 32, "num_attention_heads": 64, "num_key_value_heads": 8,
      "sliding_window": 128, "quantization_config": {"quant_method": "mxfp4"})",
                       kManySizes, 300);
}

TEST(CudaAtFullWidth, ADenseModelGivesTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288,
      "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128)",
                       kManySizes, 300);
}

TEST(CudaAtFullWidth, AQuantisedModelWithWideHeadsGivesTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288,
      "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
      "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128})",
                       kManySizes, 300);
}

// Small enough for compute-sanitizer's racecheck.
TEST(CudaInBrief, RoutedExpertsGiveTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "gpt_oss", "hidden_size": 128, "intermediate_size": 64,
      "num_local_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1, "sliding_window": 64,
      "quantization_config": {"quant_method": "mxfp4"})",
                       {112, 16, 4}, 1);
}

TEST(CudaInBrief, ADenseModelGivesTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "qwen3", "hidden_size": 128, "intermediate_size": 64,
      "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128)",
                       {112, 16, 4}, 1);
}

TEST(CudaInBrief, AQuantisedRecurrentModelGivesTheSameBitsInAnyStep) {
  expect_the_same_bits(R"("model_type": "qwen3_5_text", "hidden_size": 128, "intermediate_size": 64,
      "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
      "linear_num_key_heads": 1, "linear_num_value_heads": 1,
      "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64})",
                       {112, 16, 4}, 1);
}

}  // namespace
}  // namespace treadle::conformance
