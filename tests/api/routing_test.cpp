#include <gtest/gtest.h>

#include "backend/devices.h"
#include "families/model.h"

namespace treadle {
namespace {

TEST(BenchmarkWeights, SpreadTokensOverTheExperts) {
  const Model model = make_random_model(R"({"model_type": "gpt_oss", "vocab_size": 100,
      "hidden_size": 512, "intermediate_size": 128, "num_hidden_layers": 24,
      "num_attention_heads": 8, "num_local_experts": 32,
      "quantization_config": {"quant_method": "mxfp4"}})",
                                        {.scale = RandomWeights::Scale::benchmark});
  const auto executor = make_executor(Device::cpu, model.spec, {.max_model_len = 16, .threads = 1});
  const PageId page{0};
  executor->submit(
      {.rows = {{.count = 8, .pages = {&page, 1}}}, .tokens = {1, 2, 3, 4, 5, 6, 7, 8}});
  executor->wait();

  // Eight tokens that each pick 4 of 32 at random reach 32 * (1 - (7/8)^8) = 21.0 of them.
  const ExecutorCounters counters = executor->counters();
  EXPECT_NEAR(static_cast<double>(counters.distinct_experts) / counters.expert_blocks, 21, 1.5);
}

}  // namespace
}  // namespace treadle
