#include "local/synthetic_tokenizer.h"

#include <fmt/format.h>

#include <iterator>
#include <string>

namespace treadle {
namespace {

std::string tokenizer_json(int size) {
  std::string json = R"({"decoder":{"type":"ByteFallback"},)"
                     R"("model":{"type":"BPE","byte_fallback":true,"merges":[],"vocab":{)";
  for (int token = 0; token < size; ++token) {
    if (token < 256) {
      fmt::format_to(std::back_inserter(json), R"("<0x{:02X}>":{},)", token, token);
      continue;
    }
    std::string word = " ";
    for (int rest = token; rest > 0; rest /= 26) word += static_cast<char>('a' + rest % 26);
    fmt::format_to(std::back_inserter(json), R"("{}":{},)", word, token);
  }
  json.back() = '}';
  return json + "}}";
}

}  // namespace

Tokenizer synthetic_tokenizer(int size) { return Tokenizer::parse(tokenizer_json(size)); }

}  // namespace treadle
