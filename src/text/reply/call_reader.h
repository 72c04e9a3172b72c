#pragma once

#include "text/reply/token_parser.h"

namespace treadle {

/// Reads one tool call as it arrives, and gives out its name and then its arguments in JSON.
class CallReader {
 public:
  virtual ~CallReader() = default;

  /// Returns how much it read: all of `text`, unless it is over.
  virtual size_t read(std::string_view text, Deltas& out) = 0;
  /// Takes the token that begins and ends a string, in a format that has one.
  virtual void quote(Deltas& /*out*/) {}
  /// Its closing tag has come, so it was not cut off: supplies what the model has left out.
  virtual void complete(Deltas& /*out*/) {}
  /// Ends it where it stands. If it was no call, returns all that it read.
  virtual std::string close(Deltas& out) = 0;
  /// A tag that comes now is part of an argument.
  virtual bool in_string() const = 0;

  bool over() const { return over_; }
  bool begun() const { return begun_; }

 protected:
  bool begun_ = false;
  bool over_ = false;
};

/// Qwen3.5's, in which the `tools`, if any, say which values are strings:
/// <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>, each on a line of its own.
std::unique_ptr<CallReader> read_xml_call(std::shared_ptr<const nlohmann::ordered_json> tools);
/// Gemma 4's: call:NAME{KEY:VALUE,...}, with bare keys and a token around each string.
std::unique_ptr<CallReader> read_braced_call();

}  // namespace treadle
