// The fuzz targets' properties, on seeded damage to their seeds.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/file.h"
#include "server/fuzz/targets.h"

namespace treadle::test {
namespace {

std::vector<std::string> seeds_of(const std::string& target) {
  std::vector<std::string> seeds;
  for (const auto& file : std::filesystem::directory_iterator(FUZZ_SEEDS "/" + target)) {
    seeds.push_back(read_file(file, 1 << 20));
  }
  std::ranges::sort(seeds);
  return seeds;
}

class Parser : public testing::TestWithParam<std::string> {};

TEST_P(Parser, TakesItsSeedsAndSurvivesDamageToThem) {
  const std::vector<std::string> seeds = seeds_of(GetParam());
  for (const std::string& seed : seeds) EXPECT_TRUE(fuzz(GetParam(), seed)) << seed;

  std::mt19937 random(1);
  const auto below = [&](size_t limit) { return random() % limit; };
  for (int trial = 0; trial < 3000; ++trial) {
    std::string input = seeds[below(seeds.size())];
    for (size_t edits = 1 + below(3); edits > 0; --edits) {
      const std::string& donor = seeds[below(seeds.size())];
      const std::string patch = below(2) ? donor.substr(below(donor.size()), below(12))
                                         : std::string(1, static_cast<char>(below(256)));
      input.replace(below(input.size() + 1), below(2) ? patch.size() : below(8), patch);
    }
    ASSERT_NO_THROW(fuzz(GetParam(), input)) << input;
  }
}

INSTANTIATE_TEST_SUITE_P(, Parser,
                         testing::Values("safetensors", "gguf", "tokenizer", "jinja", "request",
                                         "reply"),
                         [](const auto& info) { return info.param; });

TEST(Requests, AnyValueInAnyPlaceIsRefusedOrAnswered) {
  using Json = nlohmann::ordered_json;
  const Json junk = Json::parse(R"([null, true, -1, 1e99, "", "é", [], [[]], {}, {"a": null}])");
  for (const std::string& seed : seeds_of("request")) {
    const std::string path = seed.substr(0, seed.find('\n') + 1);
    const Json valid = Json::parse(seed.substr(path.size())), leaves = valid.flatten();
    for (const auto& leaf : leaves.items()) {
      for (Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back()) {
        for (const Json& value : junk) {
          Json body = valid;
          body[place] = value;
          ASSERT_NO_THROW(fuzz("request", path + body.dump())) << path << body;
        }
      }
    }
  }
}

}  // namespace
}  // namespace treadle::test
