// What the conformance suite does not reach: integer formats, refusals, memory, and the engine.

#include <gmock/gmock.h>
#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/devices.h"
#include "backend/mlx/memory_plan.h"
#include "backend/mlx/weights.h"
#include "base/integers.h"
#include "conformance/devices.h"
#include "conformance/driver.h"
#include "conformance/models.h"
#include "support/reply.h"

namespace treadle::mlx {
namespace {

using namespace conformance;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kRows = 40;
constexpr int kColumns = 512;

template <class T>
struct Stored : TensorData {
  std::vector<T> values;

  void read(size_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), &std::as_bytes(std::span(values))[offset], out.size());
  }
};

struct Format {
  const char* name;
  int bits, zero, block, group;
  bool offsets = false, multipliers = false, reordered = false;
};

Matrix random_matrix(const Format& format, int count) {
  std::mt19937 random(1);
  const auto tensor = [&]<class T>(T unit, int per_row, unsigned limit) {
    const auto stored = std::make_shared<Stored<T>>();
    stored->values.resize(count * kRows * per_row);
    for (T& value : stored->values) value = static_cast<T>(random() % limit * unit);
    return Tensor{
        format.name, sizeof(T) == 1 ? DType::u8 : DType::f32, {count, kRows, per_row}, stored};
  };
  const auto scales = [&] { return tensor(0x1p-16F, kColumns / format.block, 2048); };
  const auto multipliers = [&] { return tensor(uint8_t{1}, kColumns / format.group, 64); };
  Matrix matrix{.count = count,
                .rows = kRows,
                .columns = kColumns,
                .encoding = Matrix::Encoding::integers,
                .values = tensor(uint8_t{1}, kColumns, 1 << format.bits),
                .scales = scales(),
                .block = format.block,
                .coding = {format.bits, format.zero, format.group}};
  if (format.offsets) matrix.coding.offsets = scales();
  if (format.multipliers) {
    matrix.coding.multipliers = multipliers();
    matrix.coding.offset_multipliers = multipliers();
  }
  if (format.reordered && count == 1) {
    matrix.input_order.resize(kColumns);
    std::iota(matrix.input_order.begin(), matrix.input_order.end(), 0);
    std::ranges::shuffle(matrix.input_order, random);
  }
  validate(matrix);
  return matrix;
}

/// Loads the matrix, and evaluates what `use` makes of it.
std::vector<float> with_weights(const Matrix& matrix, const auto& use) {
  const auto task = [&] {
    ThreadPool pool(1);
    Loader loader;
    const Weights weights =
        loader.add(matrix, matrix.count > 1 ? Loader::Use::stack : Loader::Use::product);
    loader.read(pool);
    mx::array result = mx::contiguous(use(weights));
    mx::eval(result);
    return std::vector(result.data<float>(), result.data<float>() + result.size());
  };
  return on_mlx_thread(task).get();
}

std::vector<float> rows_of(const Matrix& matrix, int first, int count) {
  std::vector<float> rows(count * kColumns);
  dequantize(matrix, first, rows);
  return rows;
}

class IntegerWeights : public testing::TestWithParam<Format> {};

TEST_P(IntegerWeights, AreLookedUpAsStored) {
  const Matrix matrix = random_matrix(GetParam(), 1);
  const auto found =
      with_weights(matrix, [](const Weights& w) { return w.look_up(mx::arange(kRows)); });
  EXPECT_LT(relative_error(found, rows_of(matrix, 0, kRows)), 1e-6);
}

TEST_P(IntegerWeights, MultiplyAloneAndInAStack) {
  std::vector<float> x(kColumns);
  for (int i = 0; i < kColumns; ++i) x[i] = std::sin(static_cast<float>(i * i));
  for (const int count : {1, 3}) {
    const Matrix matrix = random_matrix(GetParam(), count);
    const std::vector<float> last = rows_of(matrix, (count - 1) * kRows, kRows);
    std::vector<float> expected(kRows);
    for (int row = 0; row < kRows; ++row) {
      expected[row] = std::inner_product(x.begin(), x.end(), &last[row * kColumns], 0.0);
    }
    const auto found = with_weights(matrix, [&](const Weights& weights) {
      const mx::array input(x.begin(), {1, kColumns});
      return count == 1 ? weights.multiply(input) : weights.multiply(input, mx::array({2}), false);
    });
    EXPECT_LT(relative_error(found, expected), 1e-5) << "a stack of " << count;
  }
}

INSTANTIATE_TEST_SUITE_P(, IntegerWeights,
                         testing::Values(Format{"q8_0", 8, 128, 32, 32},
                                         Format{"q5_0", 5, 16, 32, 32},
                                         Format{"q4_1", 4, 0, 32, 32, true},
                                         Format{"q4_k", 4, 0, 256, 32, true, true},
                                         Format{"six_bits", 6, 32, 64, 64},
                                         Format{"whole_rows", 8, 128, kColumns, kColumns},
                                         Format{"reordered", 4, 8, 128, 128, true, true, true}),
                         [](const auto& test) { return test.param.name; });

TEST(Refusals, NameWhatCannotRun) {
  const auto refusal = [](const char* cause) { return ThrowsMessage<Error>(HasSubstr(cause)); };
  EXPECT_THAT([] { plan_executor(Device::mlx, test_model("qwen3_5_ratio3").spec(), {}); },
              refusal("cannot run delta-net layers"));
  Matrix matrix = random_matrix({"q6_k", 6, 32, 256, 16}, 1);
  EXPECT_THAT([&] { Loader().add(matrix); },
              refusal("tensor q6_k: the MLX back end cannot run 6-bit weights in groups of 16"));
  matrix.encoding = Matrix::Encoding::fp8;
  EXPECT_THAT([&] { Loader().add(matrix); }, refusal("cannot run FP8 weights"));
}

/// Rounding stays far below this, and one wrong page or missing gate is far above it.
constexpr double kClose = 0.05;

double median_error(const Logits& found, const Logits& expected) {
  std::vector<double> errors;
  for (const auto& [position, logits] : found) {
    errors.push_back(relative_error(logits, expected.at(position)));
  }
  std::ranges::sort(errors);
  return errors.at(errors.size() / 2);
}

TEST(Gates, OfAttentionAndOfASharedExpertAgreeWithTheCpu) {
  const TestModel& model = test_model("qwen3_5_moe_shared_expert");
  ModelSpec spec = model.spec();
  std::erase_if(spec.blocks,
                [](const Block& b) { return std::holds_alternative<DeltaNetBlock>(b); });
  const auto run = [&](Device device) {
    return Driver(*make_executor(device, spec, model.options()))
        .run_alone(random_tokens(50, spec.vocabulary(), 0));
  };
  EXPECT_LT(median_error(run(Device::mlx), run(Device::cpu)), kClose);
}

TEST(Strips, StayWithinTheirBudgetWhenManySequencesShareAPrefix) {
  constexpr int kShared = 480, kOwn = 12, kSequences = 12, kPages = 48;
  const ModelSpec spec = test_model("llama_ratio3_tied").spec();
  ExecutorOptions options{.max_model_len = 500, .max_sequences = kSequences + 1};
  const int64_t page_bytes = plan_executor(Device::mlx, spec, options).page_bytes;
  options.kv_cache_bytes = kPages * page_bytes;
  const auto executor = make_executor(Device::mlx, spec, options);
  const size_t without_strips = mx::get_active_memory();
  const int shared_pages = kShared / executor->layout().page_size;
  const int64_t budget = strip_budget(executor->layout());
  ASSERT_GT(kSequences * shared_pages, budget);

  Driver driver(*executor);
  const Tokens prefix = random_tokens(kShared, spec.vocabulary(), 0);
  Sequence& owner = driver.open(prefix);
  driver.step({{&owner, kShared, Chunk::Outputs::none}});
  std::vector<Chunk> chunks;
  for (unsigned seed = 1; seed <= kSequences; ++seed) {
    Sequence& heir = driver.open(random_tokens(kOwn, spec.vocabulary(), seed));
    heir.tokens.insert(heir.tokens.begin(), prefix.begin(), prefix.end());
    heir.pages.insert(heir.pages.begin(), owner.pages.begin(), owner.pages.begin() + shared_pages);
    heir.position = heir.write_from = kShared;
    chunks.push_back({&heir, kOwn / 4});
  }
  for (int i = 0; i < 4; ++i) {
    driver.step(chunks);
    EXPECT_LE(mx::get_active_memory() - without_strips, budget * page_bytes);
  }

  const auto cpu = make_executor(Device::cpu, spec, options);
  for (const Chunk& chunk : chunks) {
    EXPECT_LT(median_error(chunk.sequence->logits, Driver(*cpu).run_alone(chunk.sequence->tokens)),
              kClose);
  }
}

TEST(Strips, LetAFullCacheDecodeInOnePassOverTheWeights) {
  constexpr int kSequences = 4;
  const ModelSpec spec = test_model("llama_wide_mlp").spec();
  // 228 is the shortest sequence whose strip has 512 positions.
  for (const int length : {6, 228}) {
    ExecutorOptions options{.max_model_len = length, .max_sequences = kSequences};
    const Layout roomy = plan_executor(Device::mlx, spec, options);
    options.kv_cache_bytes = kSequences * ceil_div(length, roomy.page_size) * roomy.page_bytes;
    const auto executor = make_executor(Device::mlx, spec, options);
    Driver driver(*executor);
    std::vector<Chunk> decodes;
    for (unsigned seed = 0; seed < kSequences; ++seed) {
      Sequence& sequence = driver.open(random_tokens(length, spec.vocabulary(), seed));
      driver.step({{&sequence, length - (seed == 0 ? 2 : 1), Chunk::Outputs::none}});
      decodes.push_back({&sequence, 1});
    }
    const auto bytes_read = [&](const std::vector<Chunk>& chunks) {
      const int64_t before = executor->counters().bytes_read;
      driver.step(chunks);
      return executor->counters().bytes_read - before;
    };
    const int64_t alone = bytes_read({decodes[0]});
    EXPECT_LT(bytes_read(decodes), alone * 3 / 2) << "at a length of " << length;
  }
}

TEST(Strips, CountInTheMemoryPlan) {
  const ModelSpec spec = test_model("llama_ratio3_tied").spec();
  ExecutorOptions options{.max_sequences = 32, .max_step_tokens = 512};
  EXPECT_THAT([&] { plan_cache(spec, options, 6 << 20); },
              ThrowsMessage<Error>(HasSubstr("32 sequences need 0.01 GB beside the KV cache")));
  options.fit_sequences = true;
  for (const int64_t free_bytes : {3 << 20, 24 << 20, 96 << 20}) {
    const Layout layout = plan_cache(spec, options, free_bytes);
    const int64_t taken = (layout.page_count + strip_budget(layout)) * layout.page_bytes;
    EXPECT_LE(taken, free_bytes * 2 / 3);
    EXPECT_GT(taken, free_bytes * 3 / 5);
  }
}

TEST(Scheduling, PrefixHitsAndSpeculationChangeNoReply) {
  const ModelSpec spec = test_model("gpt_oss_ratio2_fp8_cache").spec();
  std::vector<Request> requests(8);
  for (unsigned i = 0; i < requests.size(); ++i) {
    Request& request = requests[i];
    request.prompt = random_tokens(100, spec.vocabulary(), 0);
    request.prompt.resize(100 + 3 * i, static_cast<TokenId>(i));
    request.max_tokens = 40;
    // A reply of two tokens repeats itself, so lookup drafts often, and is often wrong.
    request.sampling = {.temperature = 1, .seed = i};
    request.sampling.logit_bias = {{1, 30.0F}, {2, 30.0F}};
    request.sampling.logprobs = 2;
  }
  const auto engine_of = [&](int sequences, bool shortcuts) {
    return Engine(make_executor(Device::mlx, spec,
                                {.max_model_len = 200, .max_sequences = sequences, .threads = 1}),
                  {.prefix_caching = shortcuts,
                   .lookup_speculation = shortcuts,
                   .draft_costs = {.verify = 0.01F}});
  };
  Engine plain = engine_of(1, false), busy = engine_of(3, true);
  const auto expected = test::run_all(plain, requests), found = test::run_all(busy, requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    ASSERT_EQ(found[i].tokens.size(), 40) << found[i].error;
    if (!is_reproducible(Device::mlx)) continue;
    EXPECT_EQ(found[i].tokens, expected[i].tokens) << "request " << i;
    EXPECT_TRUE(found[i].logprobs == expected[i].logprobs) << "request " << i;
  }
  const EngineStats stats = busy.stats();
  EXPECT_GT(stats.cached_tokens, 0);
  EXPECT_GT(stats.accepted_tokens, 0);
  EXPECT_GT(stats.drafted_tokens, stats.accepted_tokens);
}

}  // namespace
}  // namespace treadle::mlx
