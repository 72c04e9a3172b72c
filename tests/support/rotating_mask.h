#pragma once

#include <numeric>
#include <vector>

#include "base/token_mask.h"

namespace treadle::test {

/// Forbids a third of the tokens: which third depends on all that came before.
class RotatingMask final : public TokenMask {
 public:
  static bool allows(std::span<const TokenId> before, TokenId token) {
    return (std::reduce(before.begin(), before.end()) + before.size() + token) % 3 != 0;
  }

  void allow(std::span<const TokenId> output, std::span<const TokenId> drafts,
             std::span<uint32_t> masks) override {
    const size_t words = masks.size() / (1 + drafts.size());
    std::vector<TokenId> before(output.begin(), output.end());
    for (size_t i = 0; i <= drafts.size(); ++i) {
      if (i > 0) before.push_back(drafts[i - 1]);
      for (size_t t = 0; t < 32 * words; ++t) {
        masks[i * words + t / 32] |= uint32_t{allows(before, t)} << t % 32;
      }
    }
  }
};

}  // namespace treadle::test
