#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace treadle::tokenizer {

/// What a tokenizer.json describes, with the stages of encoding in their order.
struct Pipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  /// What the post-processor puts around a text.
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;

  TokenStrings decoded;
  DecodeRules decode_rules;
  std::map<std::string, TokenId, std::less<>> added;
  std::unordered_set<TokenId> special;
  std::unordered_set<TokenId> control;
};

/// Refuses, by name, any component that it does not implement.
Pipeline parse_pipeline(std::string_view json);
/// The same from a file, which its errors name.
Pipeline read_pipeline(const std::filesystem::path& tokenizer_json);

}  // namespace treadle::tokenizer
