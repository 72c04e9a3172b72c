#include "server/json_writer.h"

#include <fmt/format.h>

#include <cmath>
#include <iterator>
#include <random>
#include <utility>

namespace treadle {

std::string& JsonWriter::next() {
  if (std::exchange(comma_due_, true)) out_ += ',';
  return out_;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ':';
  comma_due_ = false;
  return *this;
}

void JsonWriter::value(std::string_view text) {
  next() += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      out_ += {'\\', c};
    } else if (c == '\n') {
      out_ += "\\n";
    } else if (static_cast<unsigned char>(c) < ' ') {
      fmt::format_to(std::back_inserter(out_), "\\u{:04x}", static_cast<int>(c));
    } else {
      out_ += c;
    }
  }
  out_ += '"';
}

void JsonWriter::value(float number) {
  fmt::format_to(std::back_inserter(next()), "{}", std::isfinite(number) ? number : -9999.0F);
}

void JsonWriter::integer(int64_t number) {
  const fmt::format_int digits(number);
  next().append(digits.data(), digits.size());
}

void JsonWriter::value(std::span<const int32_t> numbers) {
  array([&] {
    for (const int32_t number : numbers) integer(number);
  });
}

std::string random_id() {
  thread_local std::random_device device;
  return fmt::format("{:08x}{:08x}{:08x}", device(), device(), device());
}

}  // namespace treadle
