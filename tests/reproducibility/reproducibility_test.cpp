// Through the engine and a real back end: a request's tokens and log-probabilities are the same
// bits however it is scheduled.

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <map>
#include <random>
#include <string>

#include "backend/devices.h"
#include "conformance/devices.h"
#include "families/model.h"
#include "support/reply.h"
#include "support/rotating_mask.h"

namespace treadle::test {
namespace {

constexpr int kVocabulary = 101;
constexpr int kContext = 384;

ModelSpec small_model(const std::string& family) {
  const std::map<std::string, std::string> own_fields = {
      {"qwen3", R"("num_hidden_layers": 2)"},
      {"gpt_oss", R"("num_hidden_layers": 2, "num_local_experts": 8, "sliding_window": 24,
          "quantization_config": {"quant_method": "mxfp4"})"},
      {"qwen3_5_text", R"("num_hidden_layers": 2, "full_attention_interval": 2,
          "linear_num_key_heads": 1, "linear_num_value_heads": 2)"},
      {"gemma4_text", R"("num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 24,
          "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
                          "full_attention"],
          "global_head_dim": 128, "hidden_size_per_layer_input": 32)"}};
  return make_random_model(R"({"model_type": ")" + family + R"(", )" + own_fields.at(family) +
                           R"(, "hidden_size": 64, "intermediate_size": 96,
      "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
      "max_position_embeddings": 4096, "vocab_size": )" +
                           std::to_string(kVocabulary) + "}")
      .spec;
}

/// With other RoPE frequencies and activations, a model agrees with the first often but not always.
ModelSpec draft_model(ModelSpec spec) {
  for (Block& block : spec.blocks) {
    if (auto* mlp = std::get_if<MlpBlock>(&block)) mlp->activation.up_offset = 0.15F;
    auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr) continue;
    for (float& frequency : attention->rope.frequencies) frequency *= std::pow(frequency, 0.075F);
  }
  return spec;
}

/// Half of the prompts begin with one of a few long prefixes.
std::vector<Request> mixed_requests(int count) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the same on every run.
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<Request> requests(count);
  for (int i = 0; i < count; ++i) {
    Request& request = requests[i];
    if (i >= 4 && below(2) == 0) {
      request.prompt = requests[below(4)].prompt;
      request.prompt.resize(1 + below(200));
    }
    for (int n = i < 4 ? 200 : 1 + below(60); n > 0; --n)
      request.prompt.push_back(below(kVocabulary));
    request.max_tokens = 1 + below(i % 5 == 0 ? 120 : 30);
    request.prompt_logprobs = below(10) == 0;
    if (i % 16 == 3) request.mask = std::make_shared<RotatingMask>();

    SamplingParams& sampling = request.sampling;
    sampling = {.temperature = std::array{0.0F, 0.3F, 1.0F}[below(3)], .seed = random()};
    if (below(4) != 0) sampling.logprobs = below(4);
    if (below(4) == 0) sampling.top_k = 1 + below(10);
    if (below(4) == 0) sampling.top_p = 0.8F;
    if (below(4) == 0) sampling.min_p = 0.1F;
    if (below(6) == 0) sampling.presence_penalty = sampling.frequency_penalty = 0.3F;
    if (below(6) == 0) sampling.repetition_penalty = 1.2F;
    if (below(3) == 0) sampling.logit_bias = {{below(50), 6.0F}, {50 + below(50), 6.0F}};
    if (below(4) == 0) sampling.stop_tokens = {below(kVocabulary)};
    if (below(4) == 0) sampling.min_tokens = below(*request.max_tokens);
  }
  return requests;
}

/// Shows the engine only so much of an executor's cache.
class LimitedCache final : public Executor {
 public:
  LimitedCache(std::unique_ptr<Executor> inner, int tokens)
      : inner_(std::move(inner)), layout_(inner_->layout()) {
    layout_.page_count = tokens / layout_.page_size;
  }

  std::string description() const override { return inner_->description(); }
  const Layout& layout() const override { return layout_; }
  void submit(const Step& step) override { inner_->submit(step); }
  void masks_ready() override { inner_->masks_ready(); }
  StepResult wait() override { return inner_->wait(); }
  const float* distributions() const override { return inner_->distributions(); }
  ExecutorCounters counters() const override { return inner_->counters(); }

 private:
  std::unique_ptr<Executor> inner_;
  Layout layout_;
};

enum class Drafts { none, lookup, model };

struct Variant {
  const char* name;
  int sequences = 200;
  int step_tokens = 1024;
  bool caches = false;
  bool preempts = false;
  Drafts drafts = Drafts::none;
  int threads = 1;
};

class Reproducibility : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (const auto reason = conformance::why_absent(device())) GTEST_SKIP() << *reason;
    if (!conformance::is_reproducible(device())) GTEST_SKIP() << "its bits depend on the batch";
    const auto refusal = conformance::why_refused(device(), small_model(std::get<1>(GetParam())));
    if (refusal) GTEST_SKIP() << *refusal;
  }

  static Device device() { return conformance::device_named(std::get<0>(GetParam())); }

  static Engine make_engine(const Variant& variant) {
    const std::string& family = std::get<1>(GetParam());
    // A recurrent model's step must hold a chunk.
    const int step_tokens = variant.step_tokens + (family == "qwen3_5_text" ? 64 : 0);
    const ExecutorOptions options{.max_model_len = kContext,
                                  .max_sequences = variant.sequences,
                                  .max_step_tokens = step_tokens,
                                  .kv_cache_bytes = 256 << 20,
                                  .threads = variant.threads};
    std::unique_ptr<Executor> draft;
    if (variant.drafts == Drafts::model) {
      draft = make_executor(device(), draft_model(small_model(family)),
                            draft_executor_options(options));
    }
    auto executor = make_executor(device(), small_model(family), options);
    if (variant.preempts) executor = std::make_unique<LimitedCache>(std::move(executor), 640);
    return {std::move(executor),
            {.prefix_caching = variant.caches,
             .lookup_speculation = variant.drafts == Drafts::lookup,
             .draft_costs = {.verify = 0.01F},
             .reserve_tokens = 0},
            std::move(draft)};
  }
};

TEST_P(Reproducibility, SchedulingChangesNoBit) {
  const std::vector<Request> requests = mixed_requests(200);
  Engine reference = make_engine({.name = "alone", .sequences = 1});
  const std::vector<Reply> alone = run_all(reference, requests);
  for (size_t i = 0; i < alone.size(); ++i) {
    ASSERT_NE(alone[i].finish, FinishReason::error) << alone[i].error;
    const std::span tokens(alone[i].tokens);
    for (size_t n = 0; requests[i].mask && n < tokens.size(); ++n) {
      ASSERT_TRUE(RotatingMask::allows(tokens.first(n), tokens[n])) << "request " << i;
    }
  }

  for (const Variant& variant : std::initializer_list<Variant>{
           {.name = "in a crowd", .threads = 2},
           {.name = "chunked", .sequences = 8, .step_tokens = 37},
           {.name = "cached", .sequences = 32, .caches = true, .threads = 5},
           {.name = "preempted", .sequences = 16, .preempts = true},
           {.name = "lookup", .sequences = 8, .drafts = Drafts::lookup},
           {"draft model", 8, 256, true, true, Drafts::model},
           {"all at once", 16, 61, true, true, Drafts::lookup}}) {
    SCOPED_TRACE(variant.name);
    Engine engine = make_engine(variant);
    const std::vector<Reply> replies = run_all(engine, requests);
    for (size_t i = 0; i < replies.size(); ++i) {
      ASSERT_EQ(replies[i].tokens, alone[i].tokens) << "request " << i;
      ASSERT_EQ(replies[i].finish, alone[i].finish) << "request " << i;
      ASSERT_TRUE(replies[i].logprobs == alone[i].logprobs) << "request " << i;
      ASSERT_TRUE(replies[i].prompt_logprobs == alone[i].prompt_logprobs) << "request " << i;
    }
    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.cached_tokens > 0, variant.caches);
    EXPECT_EQ(stats.preemptions > 0, variant.preempts);
    EXPECT_EQ(stats.accepted_tokens > 0, variant.drafts != Drafts::none);
    EXPECT_EQ(stats.drafted_tokens > stats.accepted_tokens, variant.drafts != Drafts::none);
  }
}

TEST_P(Reproducibility, ChainSamplingKeepsTheDistribution) {
  // Three tokens in all: the second is drafted.
  const Request request{.prompt = mixed_requests(1)[0].prompt,
                        .sampling = {.temperature = 2, .top_k = 3},
                        .max_tokens = 3};
  std::map<std::vector<TokenId>, std::array<double, 2>> counts;
  for (const Drafts drafts : {Drafts::none, Drafts::model}) {
    Engine engine = make_engine({.sequences = 16, .caches = true, .drafts = drafts});
    for (const Reply& reply : run_all(engine, std::vector(2000, request))) {
      ++counts[reply.tokens][drafts == Drafts::model ? 1 : 0];
    }
    if (drafts == Drafts::none) continue;
    EXPECT_GT(engine.stats().accepted_tokens, 100);
    EXPECT_GT(engine.stats().drafted_tokens - engine.stats().accepted_tokens, 100);
  }

  double chi_square = 0;
  for (const auto& [tokens, pair] : counts) {
    chi_square += (pair[0] - pair[1]) * (pair[0] - pair[1]) / (pair[0] + pair[1]);
  }
  // These requests cannot have seeds. With 26 degrees of freedom, chance passes 90 once in 10^8.
  EXPECT_LE(counts.size(), 27);
  EXPECT_LT(chi_square, 90);
}

TEST(CpuCache, TakesMemoryOnlyAsItIsUsed) {
  const auto resident_bytes = [] {
    int64_t size = 0;
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> size >> pages;
    return pages * getpagesize();
  };
  const int64_t before = resident_bytes();
  Engine engine(make_executor(Device::cpu, small_model("gpt_oss"),
                              {.max_sequences = 1024, .kv_cache_bytes = 1 << 30, .threads = 1}),
                {});
  run_all(engine, mixed_requests(20));
  const int64_t cache_bytes = engine.layout().page_count * engine.layout().page_bytes;
  EXPECT_GT(cache_bytes, 1 << 29);
  EXPECT_LT(resident_bytes() - before, cache_bytes / 8);
}

INSTANTIATE_TEST_SUITE_P(
    Devices, Reproducibility,
    testing::Combine(testing::Values("cpu", "cuda", "mlx"),
                     testing::Values("gpt_oss", "qwen3", "qwen3_5_text", "gemma4_text")),
    [](const auto& info) { return std::get<0>(info.param) + "_" + std::get<1>(info.param); });

}  // namespace
}  // namespace treadle::test
