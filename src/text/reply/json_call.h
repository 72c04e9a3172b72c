#pragma once

#include "text/reply/call_reader.h"

namespace treadle {

/// Reads {"name": ..., "arguments": ...} as it arrives, in any order of keys and with "parameters"
/// for "arguments". Once it is sure of a call, the arguments stream out as the model wrote them.
class JsonCall final : public CallReader {
 public:
  /// An `announced` call follows a tag, so a name is enough. Any other is told from an answer in
  /// JSON by having arguments too, and no other keys than "type" and "id".
  explicit JsonCall(bool announced) : announced_(announced) {}
  /// A call whose name came apart from the JSON, which is its arguments alone.
  static std::unique_ptr<JsonCall> named(std::string name);

  size_t read(std::string_view text, Deltas& out) override;
  std::string close(Deltas& out) override;
  bool in_string() const override { return in_string_; }

 private:
  enum class Field { key, name, arguments, other };

  void read_byte(char byte, Deltas& out);
  void end_key();
  void end_value();
  void release(Deltas& out);

  bool announced_;
  std::string held_;  ///< All that was read, until the call has begun.

  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;

  Field field_ = Field::key;
  std::string piece_;  ///< The key or the value being read.
  std::string name_;
  std::string arguments_;  ///< Those not yet released.
  bool has_arguments_ = false;
  bool streams_arguments_ = false;
};

}  // namespace treadle
