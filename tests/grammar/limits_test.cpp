// Work budgets, cancellation and the cache of compiled grammars.

#include <gmock/gmock.h>

#include <future>
#include <semaphore>
#include <thread>

#include "grammar/vocabulary.h"
#include "text/grammar/grammar_cache.h"
#include "text/grammar/metered_xgrammar.h"
#include "text/grammar/reply_rules.h"
#include "text/grammar/work_budget.h"

namespace treadle::test {
namespace {

using Answer = Constraint::Answer;
using grammar::GrammarCache;
using grammar::WorkBudget;
using testing::HasSubstr;
using testing::Throws;
using testing::ThrowsMessage;

constexpr const char* kNestedGrammar = R"gbnf(
    root ::= s "!"
    s ::= "(" s t | ")"
    t ::= [a-z ]?)gbnf";

auto throws_cancelled() { return ThrowsMessage<Error>(HasSubstr("cancelled")); }

GrammarCompiler make_compiler() { return {vocabulary(), {}, {end_token()}}; }

std::stop_token make_stopped_token() {
  const std::stop_source source;
  std::stop_source(source).request_stop();
  return source.get_token();
}

/// How many tokens of `text` are generated before the mask fails with `expected_error`.
size_t count_tokens_until_failure(const Grammar& compiled, const std::string& text,
                                  const char* expected_error = "work limit") {
  const auto throws_expected = ThrowsMessage<InvalidArgument>(
      testing::AllOf(HasSubstr("too ambiguous"), HasSubstr(expected_error)));
  Walk walk(compiled);
  EXPECT_THAT([&] { walk.accepts(text); }, throws_expected);
  EXPECT_THAT([&] { walk.allowed(); }, throws_expected);
  return walk.tokens.size();
}

TEST(MaskBudget, InterruptsOneExpensiveMask) {
  const auto compiled = make_compiler().compile({Answer::grammar, kNestedGrammar});
  Walk walk(*compiled);
  walk.tokens = vocabulary().encode(std::string(2000, '(') + ")");
  EXPECT_THAT([&] { walk.allowed(); }, ThrowsMessage<InvalidArgument>(HasSubstr("work limit")));
  EXPECT_TRUE(Walk(*compiled).accepts("((()a!"));
}

TEST(MaskBudget, FailsAtTheSameTokenEveryTime) {
  const auto compiled =
      make_compiler().compile({Answer::grammar, R"(root ::= root root root | root root | "a")"});
  const std::string text(100'000, 'a');
  auto concurrent =
      std::async(std::launch::async, [&] { return count_tokens_until_failure(*compiled, text); });
  const size_t token_count = count_tokens_until_failure(*compiled, text);
  EXPECT_EQ(concurrent.get(), token_count);
}

TEST(MaskBudget, LimitsTheSustainedRate) {
  const auto compiled = make_compiler().compile({Answer::grammar, kNestedGrammar});
  // At the first depth that fails, one mask is still within its limit.
  int mask_count = 0;
  const auto repeat_masks_at_increasing_depths = [&] {
    for (size_t depth = 16; depth < 2000; depth += depth / 2) {
      Walk walk(*compiled);
      walk.tokens = vocabulary().encode(std::string(depth, '(') + ")");
      for (mask_count = 0; mask_count < 60; ++mask_count) walk.allowed();
    }
  };
  EXPECT_THAT(repeat_masks_at_increasing_depths,
              ThrowsMessage<InvalidArgument>(HasSubstr("work limit")));
  EXPECT_GT(mask_count, 1);
}

TEST(MaskBudget, LimitsTheMemoryOfAMatcher) {
  // Each character keeps 500 parser states, which is cheap in work but not in memory.
  std::string source = "root ::= s0";
  for (int i = 1; i < 500; ++i) source += fmt::format(" | s{}", i);
  for (int i = 0; i < 500; ++i) source += fmt::format("\ns{0} ::= \"x\" s{0} | \"-{0}\"", i);
  const auto compiled = make_compiler().compile({Answer::grammar, source});
  EXPECT_GT(count_tokens_until_failure(*compiled, std::string(5000, 'x'), "memory limit"), 50);
}

TEST(MaskBudget, AllowsALongCompletion) {
  std::string text = "{";
  for (int i = 0; i < 2000; ++i) text += R"("name": [12.5, {"a": "abcdefgh abc"}], )";
  EXPECT_TRUE(Walk(*make_compiler().compile({Answer::json_object})).accepts(text + R"("z": 0})"));
}

TEST(MaskBudget, StartAllocatesNoMatcher) {
  const auto compiled = make_compiler().compile({Answer::json_object});
  WorkBudget budget({});
  const auto mask = budget.run([&] { return compiled->start({}); });
  EXPECT_EQ(budget.get_work_units(), 0);
}

/// `count` copies of `pattern`, each formatted with its index.
std::string repeat_pattern(std::string_view pattern, int count) {
  std::vector<std::string> items;
  items.reserve(count);
  for (int index = 0; index < count; ++index) {
    items.push_back(fmt::format(fmt::runtime(pattern), index));
  }
  return fmt::format("{}", fmt::join(items, ","));
}

std::string print_ebnf(int property_count) {
  const std::string schema =
      fmt::format(R"({{"properties": {{{}}}}})", repeat_pattern(R"("p{}": {{}})", property_count));
  return grammar::ReplyRules(vocabulary(), {}, {end_token()}).print({Answer::json_schema, schema});
}

TEST(Instrumentation, InterruptsEveryPhaseOfACompilation) {
  WorkBudget cancelled({}, make_stopped_token());
  EXPECT_THAT([&] { cancelled.run([] { return print_ebnf(100); }); }, throws_cancelled());
  const std::string ebnf = print_ebnf(100);
  EXPECT_THAT([&] { cancelled.run([&] { return xgrammar::Grammar::FromEBNF(ebnf); }); },
              throws_cancelled());

  const auto parsed = xgrammar::Grammar::FromEBNF(ebnf);
  xgrammar::std::vector<std::string> texts;
  for (TokenId token = 0; token < vocabulary().size(); ++token) {
    texts.emplace_back(vocabulary().bytes(token));
  }
  const xgrammar::TokenizerInfo info(texts);
  const auto compile_within = [&](WorkBudget::Limits limits, int thread_count) {
    WorkBudget budget(limits);
    budget.run([&] {
      return xgrammar::GrammarCompiler(info, thread_count, false).CompileGrammar(parsed);
    });
    return budget.get_work_units();
  };
  // The work of other threads is charged too.
  const int64_t total_units = compile_within({}, 1);
  EXPECT_NEAR(compile_within({}, 4), total_units, total_units / 100.0);
  for (const int thread_count : {1, 4}) {
    for (int tenths = 1; tenths < 10; ++tenths) {
      EXPECT_THAT([&] { compile_within({total_units * tenths / 10}, thread_count); },
                  Throws<InvalidArgument>());
    }
    EXPECT_THAT([&] { compile_within({.max_bytes = 10'000}, thread_count); },
                Throws<InvalidArgument>());
  }
}

TEST(Compiler, DoesNotCacheACancellation) {
  const GrammarCompiler compiler = make_compiler();
  const Constraint constraint{Answer::regex, "a+"};
  EXPECT_THAT([&] { compiler.compile(constraint, make_stopped_token()); }, throws_cancelled());
  EXPECT_FALSE(compiler.has_compiled(constraint));
  EXPECT_TRUE(Walk(*compiler.compile(constraint)).accepts("aa"));
  EXPECT_TRUE(compiler.has_compiled(constraint));
}

TEST(Compiler, KeysTheCacheByEveryField) {
  const GrammarCompiler compiler = make_compiler();
  for (const Constraint& constraint : std::initializer_list<Constraint>{
           {Answer::regex, "true"},
           {Answer::json_schema, "true"},
           {.answer = Answer::choice, .choices = {"a", "b"}},
           {.answer = Answer::choice, .choices = {"ab"}},
           {.answer = Answer::choice, .choices = {"ab", ""}},
           {.tools = {{"f"}}},
           {.tools = {{"f"}}, .chat = true},
           {.tools = {{"f"}}, .call_required = true, .chat = true},
           {.tools = {{"f"}}, .call_required = true, .parallel_calls = false, .chat = true},
           {.tools = {{"f", "{}"}}, .chat = true},
           {.tools = {{"f"}, {"{}"}}, .chat = true}}) {
    EXPECT_FALSE(compiler.has_compiled(constraint));
    const auto compiled = compiler.compile(constraint);
    EXPECT_TRUE(compiler.has_compiled(constraint));
    EXPECT_EQ(compiler.compile(constraint), compiled);
  }
}

TEST(Compiler, NamesTheToolThatNothingSatisfies) {
  const Constraint constraint{
      .tools = {{"f", "{}"}, {"g", "false"}}, .call_required = true, .chat = true};
  EXPECT_THAT([&] { make_compiler().compile(constraint); },
              ThrowsMessage<InvalidArgument>(HasSubstr("tool g: no text satisfies")));
}

TEST(Compiler, ResolvesReferencesInLargeObjects) {
  const auto compile_reference = [](std::string_view reference) {
    return make_compiler().compile(
        {Answer::json_schema,
         fmt::format(R"({{"$ref": "{}", "$defs": {{{}, "a/~": [{{"const": "x"}}]}}}})", reference,
                     repeat_pattern(R"("d{0}": {{"const": {0}}})", 100))});
  };
  EXPECT_TRUE(Walk(*compile_reference("#/$defs/d77")).accepts("77"));
  EXPECT_TRUE(Walk(*compile_reference("#/$defs/a~1~0/0")).accepts("\"x\""));
  for (const char* reference : {"#/$defs/d100", "#/$defs/a~1~0/00", "#/$defs/a~1~0/1", "#$defs"}) {
    EXPECT_THAT([&] { compile_reference(reference); },
                ThrowsMessage<InvalidArgument>(HasSubstr("points to nothing")));
  }
}

/// A compilation that runs until it is finished or stopped.
class CacheTest : public testing::Test {
 protected:
  std::shared_ptr<const Grammar> get_grammar(const std::stop_token& stop_token) {
    return cache_.get_or_compile(
        "key",
        [this](const std::stop_token& job_stop_token) {
          ++run_count_;
          started_.release();
          while (!is_finished_) {
            grammar::throw_if_cancelled(job_stop_token);
            std::this_thread::yield();
          }
          return GrammarCache::Result{expected_};
        },
        stop_token);
  }

  std::shared_ptr<const Grammar> expected_ = make_compiler().compile({Answer::regex, "a"});
  std::atomic<int> run_count_ = 0;
  std::atomic<bool> is_finished_ = false;
  std::counting_semaphore<> started_{0};
  GrammarCache cache_;
};

TEST_F(CacheTest, StopsACompilationWithoutWaiters) {
  std::jthread waiter([&](const std::stop_token& stop_token) {
    EXPECT_THAT([&] { get_grammar(stop_token); }, throws_cancelled());
  });
  started_.acquire();
  waiter.request_stop();
  waiter.join();
  is_finished_ = true;
  EXPECT_EQ(get_grammar({}), expected_);
  EXPECT_EQ(run_count_, 2);
}

TEST_F(CacheTest, ContinuesACompilationForTheRemainingWaiter) {
  std::jthread first([&](const std::stop_token& stop_token) {
    EXPECT_THAT([&] { get_grammar(stop_token); }, throws_cancelled());
  });
  started_.acquire();
  std::jthread second([&] { EXPECT_EQ(get_grammar({}), expected_); });
  while (cache_.count_waiters("key") < 2) std::this_thread::yield();
  first.request_stop();
  first.join();
  is_finished_ = true;
  second.join();
  EXPECT_EQ(run_count_, 1);
}

}  // namespace
}  // namespace treadle::test
