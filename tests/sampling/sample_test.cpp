#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "sampling/device.h"
#include "sampling/reference.h"

namespace treadle {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

enum class Input { logits, bf16_logits, probabilities };

const std::vector<Filters> kFilters = {
    {},
    {.temperature = 0.6F},
    {.temperature = 0},
    {.top_k = 3},
    {.top_k = 50},
    {.top_k = 700},
    {.top_p = 0.837F},
    {.top_p = 0.213F},
    {.min_p = 0.04F},
    {.top_k = 20, .top_p = 0.837F},
    {.top_k = 700, .top_p = 0.6137F},
    {.top_k = 20, .top_p = 0.6137F, .joint = true},
    {.top_k = 700, .top_p = 0.6137F, .joint = true},
    {.top_p = 0.837F, .min_p = 0.01F},
    {.temperature = 1.7F, .top_k = 200, .top_p = 0.9137F, .min_p = 0.02F},
};

/// Rows on a device, each drawn from under its own filters.
class Rows {
 public:
  Rows(Device device, const std::vector<float>& scores, int vocabulary, Input input = Input::logits)
      : device_(device),
        input_(input),
        batch_(scores.size() / vocabulary),
        sampler_(device, batch_, vocabulary),
        floats_(device, scores),
        halves_(device, input == Input::bf16_logits ? halves(scores) : std::vector<Bf16>()),
        valid_(device, batch_, 7) {}

  /// Makes `calls` calls, at consecutive offsets.
  std::vector<TokenId> draw(const std::vector<Filters>& filters, Seeding seeding = {},
                            int calls = 1) const {
    const auto column = [&]<class T>(T Filters::* field) {
      std::vector<T> values(batch_);
      for (int row = 0; row < batch_; ++row) values[row] = filters[row % filters.size()].*field;
      return Buffer(device_, values);
    };
    const auto temperature = column(&Filters::temperature);
    const auto min_p = column(&Filters::min_p);
    const auto top_k = column(&Filters::top_k);
    const auto top_p = column(&Filters::top_p);
    const Buffer<TokenId> ids(device_, calls * batch_, -7);
    SampleCall call{.bf16_logits = halves_.span(),
                    .min_p = min_p.span(),
                    .top_k = top_k.span(),
                    .top_p = top_p.span(),
                    .joint = filters[0].joint,
                    .seeding = seeding,
                    .valid = valid_.span()};
    if (input_ == Input::logits) call.logits = floats_.span();
    if (input_ == Input::probabilities) call.probabilities = floats_.span();
    if (input_ != Input::probabilities) call.temperature = temperature.span();
    for (int i = 0; i < calls; ++i, ++call.seeding.offset) {
      call.ids = ids.span().subspan(i * batch_, batch_);
      sampler_.sample(call);
    }
    return ids.read();
  }

  std::vector<uint8_t> valid() const { return valid_.read(); }

 private:
  static std::vector<Bf16> halves(const std::vector<float>& scores) {
    std::vector<Bf16> all(scores.size());
    std::ranges::transform(scores, all.begin(), Bf16::from);
    return all;
  }

  Device device_;
  Input input_;
  int batch_;
  Sampler sampler_;
  Buffer<float> floats_;
  Buffer<Bf16> halves_;
  Buffer<uint8_t> valid_;
};

class Sample : public DeviceTest {
 protected:
  /// Tests every filter on one row. A GPU has the time for more draws.
  void expect_fits(Shape shape, int vocabulary, Input input, int draws) {
    std::vector<float> scores = make_logits(shape, vocabulary, ++seed_);
    if (input == Input::bf16_logits) {
      for (float& score : scores) score = static_cast<float>(Bf16::from(score));
    }
    const bool probabilities = input == Input::probabilities;
    if (probabilities) scores = Reference(scores).probabilities();
    const auto reference = probabilities ? Reference::of_probabilities(scores) : Reference(scores);

    if (device() == Device::cuda) draws *= 4;
    const int batch = std::min(draws, device() == Device::cuda ? 8'000'000 / vocabulary : 4);
    const Rows rows(device(), repeated(scores, batch), vocabulary, input);
    for (const Filters& filters : kFilters) {
      if (probabilities && filters.temperature != 1) continue;
      EXPECT_TRUE(reference.fits(rows.draw({filters}, {++seed_}, draws / batch), filters))
          << filters.name() << "; shape " << static_cast<int>(shape) << ", input "
          << static_cast<int>(input) << ", vocabulary " << vocabulary;
    }
  }

 private:
  uint64_t seed_ = 0;
};

TEST_P(Sample, FitsEveryFilterOnSmallVocabularies) {
  int turn = 0;
  for (const int vocabulary : {1, 2, 37, 256, 257, 5003}) {
    for (const Shape shape :
         {Shape::normal, Shape::peaked, Shape::ties, Shape::rising, Shape::flat, Shape::one_hot}) {
      expect_fits(shape, vocabulary, static_cast<Input>(turn++ % 3), 1000);
    }
    ++turn;
  }
}

TEST_P(Sample, FitsEveryFilterOnLargeVocabularies) {
  expect_fits(Shape::normal, 32000, Input::bf16_logits, 600);
  expect_fits(Shape::rising, 50257, Input::probabilities, 300);
  expect_fits(Shape::peaked, 151936, Input::logits, 200);
  expect_fits(Shape::normal, 262144, Input::probabilities, 200);
  expect_fits(Shape::ties, 262144, Input::bf16_logits, 100);
  expect_fits(Shape::flat, 262144, Input::logits, 100);
  expect_fits(Shape::one_hot, 262144, Input::logits, 8);
  expect_fits(Shape::normal, SamplingPlan::kMaxVocabulary, Input::logits, 40);
}

TEST_P(Sample, FitsCloselyOverManyDraws) {
  const std::vector<float> logits = make_logits(Shape::normal, 600, 1);
  const Rows rows(device(), repeated(logits, 1000), 600);
  for (const Filters& filters : {Filters{.temperature = 2}, {.temperature = 2, .top_p = 0.7F}}) {
    EXPECT_TRUE(Reference(logits).fits(rows.draw({filters}, {}, 100), filters)) << filters.name();
  }
}

TEST_P(Sample, DoesNotFitIfAFilterIsOffOrWrong) {
  const std::vector<float> logits = make_logits(Shape::normal, 2000, 2);
  const Reference reference(logits);
  const Rows rows(device(), repeated(logits, 1000), 2000);
  const Filters both{.temperature = 2, .top_k = 20, .top_p = 0.5F};
  const std::vector<std::pair<Filters, Filters>> pairs = {
      {{.temperature = 0.8F}, {}},
      {{.top_k = 50}, {}},
      {{.top_k = 6}, {.top_k = 5}},
      {{.temperature = 2, .top_k = 700}, {.temperature = 2}},
      {{.top_p = 0.9F}, {}},
      {{.min_p = 0.02F}, {}},
      {both, {.temperature = 2, .top_k = 20}},
      {both, {.temperature = 2, .top_p = 0.5F}},
      {both, {.temperature = 2, .top_k = 20, .top_p = 0.5F, .joint = true}},
  };
  for (const auto& [a, b] : pairs) {
    SCOPED_TRACE(a.name() + " against " + b.name());
    const auto from_a = rows.draw({a}, {}, 8);
    EXPECT_TRUE(reference.fits(from_a, a));
    EXPECT_FALSE(reference.fits(from_a, b));
    EXPECT_FALSE(reference.fits(rows.draw({b}, {}, 8), a));
  }
}

TEST_P(Sample, ExtremeThresholdsGiveTheFirstOfTheBestTokens) {
  std::vector<float> logits = make_logits(Shape::normal, 3000, 3);
  logits[700] = 20;
  const std::vector<Filters> nearly = {
      {.temperature = 1e-5F}, {.temperature = 1e-44F}, {.min_p = 1}, {.min_p = 9}};
  EXPECT_THAT(Rows(device(), repeated(logits, 8), 3000).draw(nearly), testing::Each(700));
  logits[701] = logits[2999] = 20;
  const std::vector<Filters> exactly = {{.temperature = 0}, {.top_k = 1},          {.top_p = 0},
                                        {.top_p = 1e-45F},  {.temperature = kNan}, {.top_p = -1}};
  EXPECT_THAT(Rows(device(), repeated(logits, 24), 3000).draw(exactly), testing::Each(700));
}

TEST_P(Sample, ThresholdsThatAreOffChangeNoDraw) {
  const Rows rows(device(), repeated(make_logits(Shape::normal, 3000, 4), 20), 3000);
  EXPECT_EQ(rows.draw({{.top_k = -1}, {.top_k = 1 << 30}, {.top_p = 2}, {.min_p = -1}}),
            rows.draw({{}}));
}

TEST_P(Sample, FlagsRowsWithNoEligibleTokenAndNoOthers) {
  constexpr int kSize = 1001;
  for (const Input input : {Input::logits, Input::bf16_logits, Input::probabilities}) {
    const float nothing = input == Input::probabilities ? 0 : kMasked;
    std::vector<float> scores(6 * kSize, nothing);
    scores[1 * kSize + 5] = scores[2 * kSize + 5] = scores[5 * kSize + 1000] = 0.5F;
    scores[1 * kSize + 1000] = kNan;
    scores[2 * kSize + 300] = -kMasked;
    std::fill_n(&scores[3 * kSize], kSize, kNan);
    scores[4 * kSize + 9] = 0.25F;
    const Rows rows(device(), scores, kSize, input);
    for (const Filters& filters : kFilters) {
      EXPECT_THAT(rows.draw({filters}), ElementsAre(0, 0, 0, 0, 9, 1000)) << filters.name();
      EXPECT_THAT(rows.valid(), ElementsAre(0, 0, 0, 0, 1, 1)) << filters.name();
    }
  }
}

TEST_P(Sample, ARowDependsOnItsSeedAndOffsetButNotOnItsBatch) {
  constexpr int kSize = 20001;  // Odd, so that rows differ in alignment.
  constexpr int kBatch = 600;
  std::vector<Filters> filters = kFilters;
  std::erase_if(filters, [](const Filters& one) { return one.joint; });
  const std::vector<float> logits = make_logits(Shape::normal, kSize, 5);
  std::vector<uint64_t> counting(kBatch);
  std::iota(counting.begin(), counting.end(), 100);
  const Buffer numbers(device(), counting);

  const Rows all(device(), repeated(logits, kBatch), kSize);
  const auto drawn =
      all.draw(filters, {.offset = 5, .seeds = numbers.span(), .offsets = numbers.span()});
  EXPECT_NE(drawn,
            all.draw(filters, {.offset = 6, .seeds = numbers.span(), .offsets = numbers.span()}));
  for (const int batch : {70, 140}) {
    const auto some = numbers.span().first(batch);
    EXPECT_THAT(Rows(device(), repeated(logits, batch), kSize)
                    .draw(filters, {.offset = 5, .seeds = some, .offsets = some}),
                testing::ElementsAreArray(drawn.data(), batch));
  }
  const Rows one(device(), logits, kSize);
  for (int row = 0; row < 100; ++row) {
    EXPECT_THAT(one.draw({filters[row % filters.size()]}, {counting[row], counting[row] + 5}),
                ElementsAre(drawn[row]));
  }
}

TEST_P(Sample, RefusesBadCallsBeforeWriting) {
  EXPECT_THROW(SamplingPlan(device(), 0, 8), InvalidArgument);
  EXPECT_THROW(SamplingPlan(device(), 1, SamplingPlan::kMaxVocabulary + 1), InvalidArgument);
  const Sampler sampler(device(), 2, 8);
  const Buffer<float> floats(device(), 24, 1);
  const Buffer<TokenId> ids(device(), 3, -7);
  const auto rows = floats.span().first(16);
  const auto two = ids.span().first(2);
  const auto expect_refused = [&](const SampleCall& call, const char* cause) {
    EXPECT_THAT([&] { sampler.sample(call); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  };
  expect_refused({.logits = rows}, "the batch");
  expect_refused({.logits = floats.span(), .ids = ids.span()}, "from 1 to 2, not 3");
  expect_refused({.ids = two}, "exactly one");
  expect_refused({.logits = rows, .probabilities = rows, .ids = two}, "exactly one");
  expect_refused({.logits = rows.first(15), .ids = two}, "logits must have 8");
  expect_refused({.logits = rows, .top_p = rows.first(1), .ids = two}, "top_p");
  expect_refused({.probabilities = rows, .temperature = rows.first(2), .ids = two}, "needs logits");
  if (device() == Device::cuda) {
    const std::vector<float> on_host(16);
    expect_refused({.logits = on_host, .ids = two}, "logits is not in memory");
  }
  EXPECT_THROW(sampler.plan.sample({.logits = rows, .ids = two}, {}), InvalidArgument);
  EXPECT_THAT(ids.read(), testing::Each(-7));
}

TREADLE_TEST_ON_DEVICES(Sample);

#ifdef TREADLE_CUDA
class SampleOnGpu : public DeviceTest {};

TEST_P(SampleOnGpu, NearlyAlwaysDrawsWhatTheCpuDraws) {
  const auto logits = repeated(make_logits(Shape::normal, 50000, 6), 100);
  for (const Filters& filters : kFilters) {
    const auto cpu = Rows(Device::cpu, logits, 50000).draw({filters});
    const auto gpu = Rows(Device::cuda, logits, 50000).draw({filters});
    EXPECT_GE(
        std::inner_product(cpu.begin(), cpu.end(), gpu.begin(), 0, std::plus(), std::equal_to()),
        99)
        << filters.name();
  }
}

TEST_P(SampleOnGpu, ACapturedCallDrawsAnewFromItsOffsets) {
  const auto logits = repeated(make_logits(Shape::normal, 3000, 7), 16);
  const Sampler sampler(device(), 16, 3000);
  const Buffer scores(device(), logits);
  const Buffer<float> top_p(device(), 16, 0.9F);
  Buffer<uint64_t> offsets(device(), 16, 0);
  const Buffer<TokenId> ids(device(), 16, -7);
  const cuda::Stream stream = cuda::make_stream();
  const Graph graph = capture(stream.get(), [&] {
    sampler.plan.sample({.logits = scores.span(),
                         .top_p = top_p.span(),
                         .seeding = {.offsets = offsets.span()},
                         .ids = ids.span()},
                        sampler.workspace.span(), stream.get());
  });
  for (const uint64_t offset : {3, 4}) {
    offsets.write(std::vector(16, offset));
    cuda::check(cudaGraphLaunch(graph.get(), stream.get()));
    EXPECT_EQ(ids.read(), Rows(device(), logits, 3000).draw({{.top_p = 0.9F}}, {.offset = offset}));
  }
}

TREADLE_TEST_ON_GPU(SampleOnGpu);
#endif

}  // namespace
}  // namespace treadle
