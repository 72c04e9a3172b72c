#include "treadle/attention.h"

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <functional>
#include <memory>

#include "base/error.h"
#include "conformance/attention_problem.h"
#include "conformance/devices.h"

#ifdef TREADLE_CUDA
#include "backend/cuda/runtime/device.h"
#endif

namespace treadle::conformance {
namespace {

/// Memory that both the host and the device can use.
template <class T>
std::shared_ptr<T[]> allocate([[maybe_unused]] Device device, size_t count) {
#ifdef TREADLE_CUDA
  if (device == Device::cuda) return cuda::make_pinned_array<T>(count);
#endif
  return std::shared_ptr<T[]>(new T[count]);
}

/// A problem's arrays on a device, with an output that is NaN and has a token to spare.
struct Call {
  Call(const AttentionProblem& problem, Device device) : device(device) {
    for (const auto& row : problem.rows) rows.push_back({row.start, row.count, row.pages});
    const auto& shape = problem.shape;
    output_size = problem.queries.size() + shape.heads * shape.head_size;
    arguments = {.queries = upload(problem.queries, Bf16::from),
                 .keys = upload(problem.keys, Bf16::from),
                 .values = upload(problem.values, Bf16::from),
                 .output = upload(std::vector<float>(output_size, NAN), Bf16::from),
                 .rows = rows,
                 .tokens = problem.tokens(),
                 .heads = shape.heads,
                 .kv_heads = shape.kv_heads,
                 .head_size = shape.head_size,
                 .page_count = problem.page_count,
                 .page_size = shape.page_size,
                 .scale = problem.scale(),
                 .window = shape.window};
    if (shape.sinks) arguments.sinks = upload(problem.sinks, +[](float sink) { return sink; });
  }

  template <class T>
  T* upload(const std::vector<float>& values, T (*convert)(float)) {
    const auto array = allocate<T>(device, values.size());
    std::ranges::transform(values, array.get(), convert);
    arrays.push_back(array);
    return array.get();
  }

  std::vector<float> run() const {
    paged_attention(arguments, device);
#ifdef TREADLE_CUDA
    if (device == Device::cuda) cuda::check(cudaStreamSynchronize(nullptr));
#endif
    const size_t size =
        static_cast<size_t>(arguments.tokens) * arguments.heads * arguments.head_size;
    EXPECT_TRUE(untouched_from(size)) << "it wrote past the output";
    return {arguments.output, arguments.output + size};
  }

  bool untouched_from(size_t first) const {
    return std::all_of(arguments.output + first, arguments.output + output_size,
                       [](Bf16 value) { return value.bits == Bf16::from(NAN).bits; });
  }

  Device device;
  std::vector<AttentionRow> rows;
  std::vector<std::shared_ptr<void>> arrays;
  size_t output_size = 0;
  PagedAttention arguments;
};

std::string describe(const AttentionProblem& problem, size_t element) {
  const auto [heads, kv_heads, head_size, page_size, window, sinks] = problem.shape;
  int token = static_cast<int>(element / head_size / heads);
  auto row = problem.rows.begin();
  for (; token >= row->count; ++row) token -= row->count;
  return fmt::format(
      "{}/{} heads of {}, pages of {}, window {}, sinks {}: position {} in a row of {} from {}, "
      "head {}, dimension {}",
      heads, kv_heads, head_size, page_size, window, sinks, row->start + token, row->count,
      row->start, element / head_size % heads, element % head_size);
}

/// The weights may be rounded to BF16, and the output is: each by a relative 2^-8 at most.
void expect_right(const AttentionProblem& problem, const std::vector<float>& output) {
  const auto answers = problem.solve();
  for (size_t i = 0; i < answers.size(); ++i) {
    const auto [value, magnitude] = answers[i];
    ASSERT_NEAR(output[i], value, 0x1p-8 * (magnitude + std::abs(value)) + 1e-6)
        << describe(problem, i);
  }
}

/// A context of 64 whose second half is the queries. Each function takes a flat index.
AttentionProblem fixed_problem(std::vector<PageId> pages, int window, float (*query)(int),
                               float (*key)(int), float (*value)(int)) {
  AttentionProblem problem{{4, 2, 128, 16, window}, {{32, 32, std::move(pages)}}, 8};
  for (int i = 0; i < 32 * 4 * 128; ++i) problem.queries.push_back(round_to_bf16(query(i)));
  problem.keys = problem.values = std::vector<float>(8 * 16 * 2 * 128, NAN);
  for (int i = 0; i < 64 * 2 * 128; ++i) {
    const size_t place = problem.place(problem.rows[0], i / 256, 0) + i % 256;
    problem.keys[place] = round_to_bf16(key(i));
    problem.values[place] = round_to_bf16(value(i));
  }
  return problem;
}

const std::vector<PageId> kContiguous{PageId{0}, PageId{1}, PageId{2}, PageId{3}};
const std::vector<PageId> kScattered{PageId{4}, PageId{6}, PageId{5}, PageId{7}};

class PublicAttention : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (const auto reason = why_absent(GetParam())) GTEST_SKIP() << *reason;
  }
  std::vector<float> run(const AttentionProblem& problem) {
    return Call(problem, GetParam()).run();
  }
};

TEST_P(PublicAttention, HeadsReadTheirOwnKvHead) {
  const auto zero = [](int) { return 0.0f; };
  const auto problem =
      fixed_problem(kContiguous, 0, zero, zero, [](int i) { return 1.0f + i / 128 % 2; });
  const std::vector<float> output = run(problem);
  for (size_t i = 0; i < output.size(); ++i) {
    ASSERT_NEAR(output[i], i / 128 % 4 < 2 ? 1 : 2, 1.0 / 64) << describe(problem, i);
  }
}

TEST_P(PublicAttention, PageTablesAndAWideWindowChangeNothing) {
  const auto problem = [](const std::vector<PageId>& pages, int window) {
    return fixed_problem(
        pages, window, [](int i) { return (i % 23 - 11) / 16.0f; },
        [](int i) { return (i % 31 - 15) / 32.0f; }, [](int i) { return (i % 29 - 14) / 24.0f; });
  };
  const std::vector<float> output = run(problem(kContiguous, 0));
  expect_right(problem(kContiguous, 0), output);
  EXPECT_EQ(run(problem(kScattered, 0)), output);
  for (const auto& pages : {kContiguous, kScattered}) {
    EXPECT_THAT(run(problem(pages, 64)), testing::Pointwise(testing::FloatNear(9.0 / 256), output));
  }
}

TEST_P(PublicAttention, MatchesDoublePrecision) {
  for (const auto& problem : awkward_problems(round_to_bf16)) expect_right(problem, run(problem));
}

/// Adds up to 256 to the scores, or takes it away, by the key's position and the query's head.
AttentionProblem with_wild_scores(AttentionProblem problem) {
  const AttentionProblem::Shape& shape = problem.shape;
  constexpr std::array kLevels{-32.0F, -30.0F, 4.0F, -32.0F, -20.0F, 5.0F, 32.0F, 0.0F, 26.0F};
  constexpr std::array kGains{64.0F, 0.0F, -64.0F, 10.0F, -9.0F};
  for (const AttentionProblem::Row& row : problem.rows) {
    for (int key = problem.first_key(row.start); key < row.start + row.count; ++key) {
      for (int head = 0; head < shape.kv_heads; ++head) {
        problem.keys[problem.place(row, key, head)] =
            kLevels[key / (37 + 90 * head) % kLevels.size()];
      }
    }
  }
  for (size_t query = 0; query < problem.queries.size() / shape.head_size; ++query) {
    problem.queries[query * shape.head_size] = kGains[query % kGains.size()];
  }
  return problem;
}

TEST_P(PublicAttention, ScoresMayBeFarFromZero) {
  for (const AttentionProblem::Shape shape :
       {AttentionProblem::Shape{6, 2, 64, 16}, {6, 2, 64, 16, 30, true}, {4, 2, 128, 16, 300}}) {
    const auto problem = with_wild_scores(
        AttentionProblem::random(shape, {{0, 1}, {0, 400}, {100, 2}, {700, 1}}, round_to_bf16));
    expect_right(problem, run(problem));
  }
}

TEST_P(PublicAttention, AQueryAloneGivesTheSameBits) {
  for (const auto& [size, window] : {std::pair{64, 0}, {64, 100}, {128, 0}, {256, 0}, {512, 100}}) {
    const auto problem = with_wild_scores(
        AttentionProblem::random({6, 2, size, 16, window, true}, {{900, 300}}, round_to_bf16));
    const std::vector<float> whole = run(problem);
    const int width = 6 * size;
    for (const int token : {0, 123, 124, 299}) {
      AttentionProblem alone = problem;
      alone.rows[0].start += token;
      alone.rows[0].count = 1;
      alone.queries.assign(&problem.queries[token * width],
                           &problem.queries[token * width] + width);
      EXPECT_TRUE(run(alone) == std::vector(&whole[token * width], &whole[token * width] + width))
          << "position " << 900 + token << ", head size " << size << ", window " << window;
    }
  }
}

TEST_P(PublicAttention, RefusesBadArgumentsByName) {
  const auto problem = AttentionProblem::random({4, 2, 64, 16}, {{0, 3}, {20, 2}}, round_to_bf16);
  const std::pair<const char*, std::function<void(Call&)>> faults[] = {
      {"queries", [](Call& call) { call.arguments.queries = nullptr; }},
      {"keys", [](Call& call) { ++call.arguments.keys; }},
      {"head_size", [](Call& call) { call.arguments.head_size = 96; }},
      {"kv_heads", [](Call& call) { call.arguments.kv_heads = 3; }},
      {"kv_heads", [](Call& call) { call.arguments.kv_heads = 0; }},
      {"page_size", [](Call& call) { call.arguments.page_size = 24; }},
      {"scale", [](Call& call) { call.arguments.scale = NAN; }},
      {"window", [](Call& call) { call.arguments.window = -1; }},
      {"tokens", [](Call& call) { call.arguments.tokens = 4; }},
      {"rows", [](Call& call) { call.arguments.rows = {}; }},
      {"row 0", [](Call& call) { call.rows[0].count = 0; }},
      {"row 1", [](Call& call) { call.rows[1].start = INT32_MAX; }},
      {"row 1: expected 3 pages", [](Call& call) { call.rows[1].start = 31; }},
      {"expected pages 0 to 0", [](Call& call) { call.arguments.page_count = 1; }},
      {"device", [](Call& call) { call.device = Device::automatic; }},
  };
  for (const auto& [words, spoil] : faults) {
    Call call(problem, GetParam());
    spoil(call);
    EXPECT_THAT([&] { call.run(); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words)));
    EXPECT_TRUE(call.untouched_from(0)) << words;
  }
}

INSTANTIATE_TEST_SUITE_P(, PublicAttention, testing::Values(Device::cpu, Device::cuda),
                         [](const auto& test) { return name_of(test.param); });

}  // namespace
}  // namespace treadle::conformance
