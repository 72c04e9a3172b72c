// Lets the Python tests and the benchmark call the tokenizer: tokenizer_driver TOKENIZER_JSON.
// Each line of input is a command, and gets one line of output. Text travels in hexadecimal.
//
//   encode ADD_SPECIAL xTEXT [PLAIN_BEGIN PLAIN_END]...   the ids
//   decode SKIP_SPECIAL ID...                             the text
//   time                                                  CPU seconds of the last load or encode

#include <fmt/ranges.h>

#include <charconv>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <iterator>
#include <sstream>

#include "text/detokenizer.h"

namespace {

using namespace treadle;

double seconds = 0;

auto timed(const auto& work) {
  const std::clock_t start = std::clock();
  auto result = work();
  seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  return result;
}

void run_encode(const Tokenizer& tokenizer, std::istream& arguments) {
  bool add_special_tokens = false;
  std::string hex;
  arguments >> add_special_tokens >> hex;
  std::string text;
  for (size_t i = 1; i + 1 < hex.size(); i += 2) {
    uint8_t byte = 0;
    std::from_chars(&hex[i], &hex[i] + 2, byte, 16);
    text += static_cast<char>(byte);
  }
  std::vector<TextRange> plain;
  for (TextRange range; arguments >> range.begin >> range.end;) plain.push_back(range);
  const auto tokens = timed([&] { return tokenizer.encode(text, {add_special_tokens, plain}); });
  fmt::println("{}", fmt::join(tokens, " "));
}

void run_decode(const Tokenizer& tokenizer, std::istream& arguments) {
  DecodeOptions options;
  arguments >> options.skip_special_tokens;
  const std::vector<TokenId> tokens(std::istream_iterator<TokenId>{arguments}, {});
  for (const uint8_t byte : decode(tokenizer, tokens, options)) fmt::print("{:02x}", byte);
  fmt::println("");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw Error("usage: tokenizer_driver TOKENIZER_JSON");
  std::ios::sync_with_stdio(false);
  const Tokenizer tokenizer = timed([&] { return Tokenizer::load(argv[1]); });
  for (std::string line, command; std::getline(std::cin, line);) {
    std::istringstream arguments(line);
    arguments >> command;
    if (command == "encode") run_encode(tokenizer, arguments);
    if (command == "decode") run_decode(tokenizer, arguments);
    if (command == "time") fmt::println("{}", seconds);
  }
  return 0;
} catch (const Error& error) {
  fmt::println(stderr, "{}", error.what());
  return 1;
}
