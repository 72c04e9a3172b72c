#include "text/stop_strings.h"

#include <gtest/gtest.h>

#include <random>

namespace treadle {
namespace {

using Stops = std::vector<std::string>;

TEST(StopStrings, HoldsBackOnlyWhatMayBeginAStop) {
  StopStrings stops(Stops{"END", ""});
  EXPECT_EQ(stops.push("the E"), "the ");
  EXPECT_EQ(stops.push("N"), "");
  EXPECT_EQ(stops.push("TER E"), "ENTER ");
  EXPECT_EQ(stops.finish(), "E");
  EXPECT_FALSE(stops.matched());
}

TEST(StopStrings, TheStopThatCompletesEarliestWins) {
  StopStrings stops(Stops{"abcd", "bc"});
  EXPECT_EQ(stops.push("xabcd"), "xa");
  EXPECT_EQ(stops.matched(), 1);
  EXPECT_EQ(stops.push("more"), "");
  EXPECT_EQ(stops.finish(), "");
}

TEST(StopStrings, NeverCutsACharacter) {
  StopStrings stops(Stops{"é!"});
  EXPECT_EQ(stops.push("è"), "è");
  EXPECT_EQ(stops.push("é"), "");
  EXPECT_EQ(stops.push("é!"), "é");
}

TEST(StopStrings, FollowsALongPartialMatch) {
  constexpr size_t kLength = 200'000;
  StopStrings stops(Stops{std::string(kLength, 'a') + "b"});
  size_t released = 0;
  for (size_t i = 0; i < 3 * kLength; ++i) released += stops.push("a").size();
  EXPECT_EQ(released, 2 * kLength);
  EXPECT_EQ(stops.push("b"), "");
  EXPECT_EQ(stops.matched(), 0);
}

/// The text before the stop, and the stop.
std::pair<std::string, std::optional<size_t>> search(const std::string& text, const Stops& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      const auto stop = std::ranges::find(stops, text.substr(begin, end - begin));
      if (stop != stops.end()) return {text.substr(0, begin), stop - stops.begin()};
    }
  }
  return {text, std::nullopt};
}

TEST(StopStrings, AgreesWithAPlainSearchHoweverTheTextIsDivided) {
  std::mt19937 random(1);
  const auto word = [&](size_t longest) {
    std::string text(random() % (longest + 1), 'a');
    for (char& letter : text) letter += random() % 3;
    return text;
  };
  for (int trial = 0; trial < 20'000; ++trial) {
    const Stops list{word(6), word(6), word(6), word(6)};
    StopStrings stops(list);
    std::string text;
    std::string released;
    for (int piece = 0; piece < 8; ++piece) {
      const std::string delta = word(4);
      text += delta;
      released += stops.push(delta);
    }
    released += stops.finish();
    ASSERT_EQ(std::pair(released, stops.matched()), search(text, list)) << text;
  }
}

}  // namespace
}  // namespace treadle
