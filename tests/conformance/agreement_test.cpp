// Back ends round differently, and how far rounding moves the logits depends on the model. So the
// yardstick is the CPU back end against itself, with one BF16 rounding's worth of noise put into
// the input of every block. A back end rounds a few times in a block, and may be off by three
// times as much.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "conformance/devices.h"
#include "conformance/fixture.h"

namespace treadle::conformance {
namespace {

constexpr double kAllowance = 3;

struct Floats : TensorData {
  std::vector<float> values;

  void read(size_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), &std::as_bytes(std::span(values))[offset], out.size());
  }
};

ModelSpec with_rounding_noise(ModelSpec spec) {
  std::mt19937 random(1);
  const auto disturb = [&](Tensor& weight) {
    const auto floats = std::make_shared<Floats>();
    floats->values = weight.to_floats();
    for (float& value : floats->values) value *= random() % 2 == 0 ? 1 + 0x1p-9f : 1 - 0x1p-9f;
    weight = {weight.name, DType::f32, weight.shape, floats};
  };
  const auto disturb_input = [&](auto& block) {
    if constexpr (requires { block.norm; }) disturb(block.norm.weight);
  };
  for (Block& block : spec.blocks) std::visit(disturb_input, block);
  disturb(spec.final_norm.weight);
  return spec;
}

Logits run_on(Device device, const ModelSpec& spec, ExecutorOptions options, const Tokens& tokens,
              bool precise = true) {
  options.threads = 3;
  options.precise_activations = precise;
  return Driver(*make_executor(device, spec, options)).run_alone(tokens);
}

std::vector<double> errors_of(const Logits& found, const Logits& expected) {
  std::vector<double> errors;
  for (const auto& [position, logits] : expected) {
    errors.push_back(relative_error(found.at(position), logits));
  }
  return errors;
}

double median(std::span<const double> values) {
  std::vector<double> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

/// Compares medians over each run of positions, and then counts the positions that are far out. A
/// near tie between experts makes those, with any rounding.
testing::AssertionResult agrees(std::span<const double> errors, std::span<const double> yardstick,
                                bool routed) {
  constexpr size_t kRun = 100;
  for (size_t first = 0; first + kRun <= errors.size(); first += kRun) {
    const double error = median(errors.subspan(first, kRun));
    const double limit = kAllowance * median(yardstick.subspan(first, kRun));
    if (error <= limit) continue;
    return testing::AssertionFailure() << fmt::format(
               "the median relative error from position {} to {} is {:.2e}, above {:.2e}; there it "
               "begins {:.1e} {:.1e} {:.1e} {:.1e}, and over all positions it is {:.2e}",
               first, first + kRun - 1, error, limit, errors[first], errors[first + 1],
               errors[first + 2], errors[first + 3], median(errors));
  }
  const double far = 4 * kAllowance * median(yardstick);
  const auto is_far = [&](double error) { return error > far; };
  const auto count = std::ranges::count_if(errors, is_far);
  const double limit =
      kAllowance * std::ranges::count_if(yardstick, is_far) + (routed ? errors.size() / 100.0 : 0);
  if (count <= limit && std::isfinite(std::ranges::max(errors))) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format(
             "{} positions have a relative error above {:.2e}, where {:.0f} may; the first is {}, "
             "and the largest error is {:.2e}",
             count, far, limit, std::ranges::find_if(errors, is_far) - errors.begin(),
             std::ranges::max(errors));
}

TEST_P(Conformance, AgreesWithTheCpu) {
  const auto& [tokens, found] = long_text();
  const Logits expected =
      run_on(Device::cpu, spec(), model().options(), tokens, /*precise=*/device() != Device::cpu);
  if (device() == Device::cpu) {
    EXPECT_TRUE(same_bits(found, expected)) << "on another number of threads";
    return;
  }
  const Logits noisy = run_on(Device::cpu, with_rounding_noise(spec()), model().options(), tokens);
  const std::vector<double> errors = errors_of(found, expected);
  const std::vector<double> yardstick = errors_of(noisy, expected);
  fmt::print("median relative error {:.2e}, yardstick {:.2e}\n", median(errors), median(yardstick));
  const bool routed = std::holds_alternative<ExpertsBlock>(spec().blocks.back());
  EXPECT_TRUE(agrees(errors, yardstick, routed));

  if (const int chunk = layout().state_chunk; chunk > 0) {
    const Logits chunked = driver().run_alone(tokens, (model().length - 100) / chunk * chunk);
    const std::vector<double> chunked_errors = errors_of(chunked, expected);
    fmt::print("in chunked form {:.2e}\n", median(chunked_errors));
    EXPECT_TRUE(agrees(chunked_errors, yardstick, routed)) << "in chunked form";
  }
}

// Where a device's bits do not depend on the batch, other tests say more. The CPU takes this one
// for recurrent models, which MLX refuses.
TEST_P(Conformance, AgreesWithTheCpuWhenBatchedAndResumed) {
  const bool recurrent = layout().state_bytes > 0;
  if (device() != (recurrent ? Device::cpu : Device::mlx)) GTEST_SKIP() << "it is for MLX";
  const Tokens& tokens = text(1).tokens;
  const int shared_pages = 2, shared = shared_pages * layout().page_size;
  Sequence& donor = driver().open(tokens);
  driver().step({{&donor, shared}});
  Sequence& heir = driver().open(tokens);
  std::copy_n(donor.pages.begin(), shared_pages, heir.pages.begin());
  heir.position = heir.write_from = shared;
  heir.logits = donor.logits;
  driver().step({}, {{donor.slot, heir.slot}});
  Sequence& other = driver().open(text(2).tokens);
  // Runs the heir's next token with wrong ones after it, and takes those back.
  const auto go_astray = [&](int count, int drafts) {
    const int resume = heir.position + 1;
    std::ranges::copy(noise(count), heir.tokens.begin() + resume);
    Step step{.wants_logits = true};
    Row& row = driver().add_row(step, heir, 1 + count);
    row.drafts = drafts;
    (drafts > 0 ? row.samples : row.scores) = true;
    executor().submit(step);
    heir.logits[resume - 1] = logits_at(executor().wait(), 0, layout().vocabulary);
    heir.tokens = tokens;
    heir.position = resume;
  };
  while (heir.left() > 0) {
    for (const int count : {1, 1, 4, 1, 8, 9, 1, 40}) {
      if (count == 1 && heir.left() > kMaxDrafts) go_astray(kMaxDrafts, kMaxDrafts);
      // Recurrent state takes back only drafts.
      const int rewind = layout().ring_rewind;
      if (count == 8 && !recurrent && heir.left() > rewind) go_astray(rewind, 0);
      if (heir.left() > 0) driver().step({{&other, 1}, {&heir, std::min(count, heir.left())}});
    }
  }

  const Logits expected = run_on(Device::cpu, spec(), model().options(), tokens);
  const Logits noisy = run_on(Device::cpu, with_rounding_noise(spec()), model().options(), tokens);
  EXPECT_TRUE(agrees(errors_of(heir.logits, expected), errors_of(noisy, expected),
                     std::holds_alternative<ExpertsBlock>(spec().blocks.back())));
}

TEST(Agreement, NoticesSmallFaults) {
  const TestModel& model = test_model("gpt_oss_ratio8_mxfp4_40_experts");
  const ModelSpec spec = model.spec();
  const Tokens tokens = random_tokens(300, spec.vocabulary(), 0);
  const Logits expected = run_on(Device::cpu, spec, model.options(), tokens);
  const auto errors = [&](const ModelSpec& changed) {
    return errors_of(run_on(Device::cpu, changed, model.options(), tokens), expected);
  };
  const std::vector<double> yardstick = errors(with_rounding_noise(spec));
  const auto accepts = [&](const auto& change) {
    ModelSpec changed = spec;
    change(std::get<AttentionBlock>(changed.blocks[0]), std::get<ExpertsBlock>(changed.blocks[1]));
    return agrees(errors(changed), yardstick, /*routed=*/true);
  };
  EXPECT_TRUE(accepts([](auto& attention, auto&) { attention.scale *= 1 + 0x1p-9f; }));
  EXPECT_FALSE(accepts([](auto& attention, auto&) { attention.scale *= 1.05f; }));
  EXPECT_FALSE(accepts([](auto& attention, auto&) { attention.window += 1; }));
  EXPECT_FALSE(accepts([](auto& attention, auto&) { attention.sinks.reset(); }));
  EXPECT_FALSE(accepts([](auto&, auto& experts) { experts.activation.clamp = 8; }));
  EXPECT_FALSE(accepts([](auto&, auto& experts) { experts.down.bias.reset(); }));
}

TEST_P(Conformance, Fp8CacheIsHalfTheSizeAndClose) {
  if (model().kv_type != KvType::fp8) GTEST_SKIP() << "this model's cache is BF16";
  ExecutorOptions options = model().options();
  options.kv_type = KvType::bf16;
  const auto wider = make_executor(device(), spec(), options);
  EXPECT_EQ(2 * layout().page_bytes, wider->layout().page_bytes);
  EXPECT_EQ(2 * layout().ring_bytes, wider->layout().ring_bytes);

  // FP8 has 4 bits fewer than BF16.
  const auto& [tokens, found] = text(1);
  const Logits expected = Driver(*wider).run_alone(tokens);
  const Logits noisy =
      run_on(device(), with_rounding_noise(spec()), options, tokens, /*precise=*/false);
  const double error = median(errors_of(found, expected));
  const double yardstick = median(errors_of(noisy, expected));
  EXPECT_GT(error, yardstick);
  EXPECT_LT(error, 16 * kAllowance * yardstick);
}

}  // namespace
}  // namespace treadle::conformance
