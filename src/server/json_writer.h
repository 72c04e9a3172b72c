#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace treadle {

/// Appends one JSON value to a string, building no tree. Text must be valid UTF-8.
/// `object` and `array` take a function that writes their members.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& key(std::string_view name);

  void value(std::string_view text);
  void value(std::nullptr_t) { next() += "null"; }
  void value(const char* text) { value(std::string_view(text)); }
  /// JSON has no infinities: an impossible token's log-probability is written as OpenAI's -9999.
  void value(float number);
  void value(std::integral auto number) { integer(static_cast<int64_t>(number)); }
  void value(std::span<const int32_t> numbers);
  /// Text that is JSON already: a value or, in an object, one or more members.
  void raw(std::string_view json) { next() += json; }
  template <class T>
  void value(const std::optional<T>& maybe) {
    maybe ? value(*maybe) : value(nullptr);
  }

  void field(std::string_view name, const auto& content) { key(name).value(content); }
  void object(const auto& write_members) { enclose('{', write_members, '}'); }
  void array(const auto& write_items) { enclose('[', write_items, ']'); }

 private:
  /// The output, with a comma if one is due.
  std::string& next();
  void integer(int64_t number);

  void enclose(char open, const auto& write, char close) {
    next() += open;
    comma_due_ = false;
    write();
    out_ += close;
    comma_due_ = true;
  }

  std::string& out_;
  bool comma_due_ = false;
};

/// 96 random bits as text, for the ids in a reply.
std::string random_id();

}  // namespace treadle
