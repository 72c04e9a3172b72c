// grammar_bench TOKENIZER_JSON [FILTER]: the CPU time of constraints at their usual size and at ten
// times that, in each phase. The masks are those of random completions.

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <functional>
#include <random>

#include "base/error.h"
#include "base/integers.h"
#include "text/grammar.h"
#include "text/grammar/reply_rules.h"

namespace treadle {
namespace {

using Answer = Constraint::Answer;
using Calls = ReplyFormat::Calls;

constexpr int kMaskCount = 300;

struct Workload {
  std::string name;
  int usual_size;
  std::function<Constraint(int size)> make_constraint;
  Calls calls = Calls::tagged_json;
};

/// `count` copies of `pattern`, with `@` replaced by the index and `+` by the next index.
std::string repeat_pattern(std::string_view pattern, int count, std::string_view separator = ",") {
  std::vector<std::string> items(count);
  for (int index = 0; index < count; ++index) {
    for (const char byte : pattern) {
      items[index] += byte == '@'   ? std::to_string(index)
                      : byte == '+' ? std::to_string(index + 1)
                                    : std::string(1, byte);
    }
  }
  return fmt::format("{}", fmt::join(items, separator));
}

Constraint make_tools(int tool_count) {
  Constraint constraint{.call_required = true, .chat = true};
  for (int index = 0; index < tool_count; ++index) {
    constraint.tools.emplace_back(
        fmt::format("tool_{}", index),
        fmt::format(R"({{"properties":{{"path{0}":{{"type":"string"}},"line{0}":)"
                    R"({{"type":"integer"}},"mode":{{"enum":["a{0}","b"]}}}},)"
                    R"("required":["path{0}"]}})",
                    index));
  }
  return constraint;
}

std::vector<Workload> make_workloads() {
  const auto make_schema = [](const std::string& members) {
    return Constraint{Answer::json_schema, "{" + members + "}"};
  };
  const auto make_properties = [](int size) {
    return R"("properties":{)" + repeat_pattern(R"("field_@":{"type":"string"})", size) + "}";
  };
  return {
      {"keys", 2000, [=](int size) { return make_schema(repeat_pattern(R"("k@":0)", size)); }},
      {"optional properties", 30, [=](int size) { return make_schema(make_properties(size)); }},
      {"required properties", 100,
       [=](int size) {
         return make_schema(make_properties(size) + R"(,"required":[)" +
                            repeat_pattern(R"("field_@")", size) + "]");
       }},
      {"enum values", 500,
       [=](int size) {
         return make_schema(R"("enum":[)" + repeat_pattern(R"("v@")", size) + "]");
       }},
      {"choices", 500,
       [](int size) {
         Constraint constraint{Answer::choice};
         for (int i = 0; i < size; ++i) constraint.choices.push_back(fmt::format("choice {}", i));
         return constraint;
       }},
      {"JSON tools", 25, make_tools},
      {"XML tools", 25, make_tools, Calls::tagged_xml},
      {"$ref chain", 20,
       [=](int size) {
         return make_schema(fmt::format(
             R"("$ref":"#/$defs/d0","$defs":{{{},"d{}":{{"type":"string"}}}})",
             repeat_pattern(R"("d@":{"properties":{"a":{"$ref":"#/$defs/d+"}}})", size), size));
       }},
      {"nesting", 6,
       [=](int size) {
         return make_schema(repeat_pattern(R"("items":{)", size, "") + R"("type":"string")" +
                            std::string(size, '}'));
       }},
      {"regex length", 50,
       [](int size) {
         return Constraint{Answer::regex, repeat_pattern(R"(\d{1,3}(a|b@)-)", size, "")};
       }},
      {"maxLength", 200,
       [=](int size) { return make_schema(fmt::format(R"("items":{{"maxLength":{}}})", size)); }},
      {"GBNF rules", 10,
       [](int size) {
         return Constraint{
             Answer::grammar,
             fmt::format(
                 "root ::= r0\n{}\nr{} ::= [a-z]{{1,}}",
                 repeat_pattern(R"gbnf(r@ ::= r+ (" op@ " r+)* | "(" r0 ")")gbnf", size, "\n"),
                 size)};
       }},
  };
}

/// The CPU time of all threads.
double measure_milliseconds(const std::function<void()>& function) {
  const std::clock_t start = std::clock();
  function();
  return 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double measure_mean_mask_milliseconds(const Grammar& compiled, int token_count, TokenId end_token) {
  std::mt19937 random(1);
  std::shared_ptr<TokenMask> mask;
  std::vector<TokenId> output;
  double total_milliseconds = 0;
  for (int step = 0; step < kMaskCount; ++step) {
    if (output.empty()) mask = compiled.start({});
    std::vector<uint32_t> words(ceil_div(token_count, 32));
    total_milliseconds += measure_milliseconds([&] { mask->allow(output, {}, words); });
    std::vector<TokenId> allowed;
    for (TokenId token = 0; token < token_count; ++token) {
      if ((words[token / 32] >> token % 32 & 1) != 0) allowed.push_back(token);
    }
    output.push_back(allowed.at(random() % allowed.size()));
    if (output.back() == end_token) output.clear();
  }
  return total_milliseconds / kMaskCount;
}

void run_workload(const Tokenizer& tokenizer, const Workload& workload, int size) {
  const TokenId end_token = tokenizer.find_added("<|endoftext|>").value();
  const bool is_harmony = tokenizer.find_added("<|channel|>").has_value();
  const ReplyFormat format{is_harmony && workload.calls == Calls::tagged_json ? Calls::harmony
                                                                              : workload.calls};
  const GrammarCompiler compiler(tokenizer, format, {end_token});
  compiler.compile({Answer::regex, "a"});  // Converts the vocabulary.

  const Constraint constraint = workload.make_constraint(size);
  const grammar::ReplyRules rules(tokenizer, format, {end_token});
  std::shared_ptr<const Grammar> compiled;
  fmt::print("{:20}{:7}", workload.name, size);
  try {
    fmt::print("{:10.1f}", measure_milliseconds([&] { rules.print(constraint); }));
    fmt::print("{:12.0f}", measure_milliseconds([&] { compiled = compiler.compile(constraint); }));
    fmt::print("{:11.2f}", measure_milliseconds([&] { compiler.has_compiled(constraint); }));
    fmt::println("{:9.3f}", measure_mean_mask_milliseconds(*compiled, tokenizer.size(), end_token));
  } catch (const Error& error) {
    fmt::println("  {}", error.what());
  }
  std::fflush(stdout);
}

}  // namespace
}  // namespace treadle

int main(int argc, char** argv) {
  if (argc < 2) {
    fmt::println(stderr, "usage: grammar_bench TOKENIZER_JSON [FILTER]");
    return 2;
  }
  const auto tokenizer = treadle::Tokenizer::load(argv[1]);
  fmt::println("{:20}{:>7}{:>10}{:>12}{:>11}{:>9}", "workload", "size", "rules ms", "compile ms",
               "lookup ms", "mask ms");
  for (const auto& workload : treadle::make_workloads()) {
    if (argc > 2 && !workload.name.contains(argv[2])) continue;
    for (const int scale : {1, 10}) {
      treadle::run_workload(tokenizer, workload, scale * workload.usual_size);
    }
  }
}
