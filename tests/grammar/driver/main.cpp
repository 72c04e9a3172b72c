// Reads lines of {"kind": ..., "source": ..., "texts": [...], "samples": N}, and answers each with
// the reason for a refusal, or with which of the texts the grammar accepts and some others that it
// generates. For the kinds "xml" and "braces" the source is a tool's schema, and the samples are
// the arguments of calls in that format, as its parser reads them.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "grammar/vocabulary.h"

namespace {

using namespace treadle;
using Json = nlohmann::ordered_json;

std::vector<std::string> sample_calls(const ReplyFormat& format, const std::string& schema,
                                      int count, std::mt19937& random) {
  const auto grammar = GrammarCompiler(test::vocabulary(), format, {test::end_token()})
                           .compile({.tools = {{"f", schema}},
                                     .call_required = true,
                                     .parallel_calls = false,
                                     .chat = true});
  const Json function = {{"name", "f"}, {"parameters", Json::parse(schema)}};
  const auto tools = std::make_shared<const Json>(Json::array({{{"function", function}}}));
  std::vector<std::string> samples;
  for (int i = 0; i < count; ++i) {
    test::Walk walk(*grammar);
    if (!walk.finish(random)) continue;
    const auto parser = ReplyParser::create(format, test::vocabulary(), {{}, true, tools});
    samples.push_back(parser->push(walk.tokens).back().text);
  }
  return samples;
}

}  // namespace

int main() {
  const GrammarCompiler compiler(test::vocabulary(), {}, {test::end_token()});
  using enum Constraint::Answer;
  const std::map<std::string, Constraint::Answer> kinds{
      {"schema", json_schema}, {"regex", regex}, {"gbnf", grammar}};
  std::mt19937 random(1);
  for (std::string line; std::getline(std::cin, line);) {
    const auto question = nlohmann::json::parse(line);
    nlohmann::json answer{{"accepted", nlohmann::json::array()},
                          {"samples", nlohmann::json::array()}};
    try {
      if (!kinds.contains(question["kind"])) {
        using enum ReplyFormat::Calls;
        const ReplyFormat format{question["kind"] == "xml" ? tagged_xml : tagged_braces};
        answer["samples"] = sample_calls(format, question["source"], question["samples"], random);
        std::cout << answer << '\n' << std::flush;
        continue;
      }
      const auto compiled = compiler.compile({kinds.at(question["kind"]), question["source"]});
      for (const auto& text : question["texts"]) {
        answer["accepted"].push_back(test::Walk(*compiled).accepts(text.get<std::string>()));
      }
      for (int i = 0; i < question["samples"].get<int>(); ++i) {
        if (test::Walk walk(*compiled); walk.finish(random))
          answer["samples"].push_back(walk.text());
      }
    } catch (const InvalidArgument& error) {
      answer = {{"error", error.what()}};
    }
    std::cout << answer << '\n' << std::flush;
  }
}
