#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace treadle {

/// Cuts a stream of text before its first stop string. The stop that completes earliest wins, and
/// of two that complete together, the longer. How the text is divided never changes the result,
/// and time is linear in the text plus the stops. Copies share the compiled stops.
class StopStrings {
 public:
  /// Empty strings are ignored.
  explicit StopStrings(std::span<const std::string> stops = {});

  /// The text that is now known to lie before any stop. Whatever may begin a stop is held back.
  /// Whole characters in give whole characters out. After a stop, returns nothing.
  std::string push(std::string_view text);
  /// Releases what was held back, when the stream ends without a stop.
  std::string finish();

  /// The index of the stop that ended the stream.
  std::optional<size_t> matched() const { return matched_; }

 private:
  class Automaton;

  std::shared_ptr<const Automaton> automaton_;
  uint32_t node_ = 0;
  std::string held_;
  size_t released_ = 0;  ///< Bytes at the front of `held_` that were already returned.
  std::optional<size_t> matched_;
};

}  // namespace treadle
