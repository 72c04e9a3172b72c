#include "base/terminal.h"

#include <fmt/format.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/spdlog.h>
#include <utf8proc.h>

#include <cstdio>
#include <iterator>
#include <memory>
#include <utility>

namespace treadle {
namespace {

class EscapedMessageFlag : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& output) override {
    output.append(escape_controls({message.payload.data(), message.payload.size()}));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<EscapedMessageFlag>();
  }
};

}  // namespace

std::string escape_controls(std::string_view text, std::string_view allowed_controls) {
  std::string escaped;
  while (!text.empty()) {
    utf8proc_int32_t code_point = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                         std::ssize(text), &code_point);
    const std::string_view character = text.substr(0, length > 0 ? length : 1);
    const bool is_printable = length > 0 && utf8proc_category(code_point) != UTF8PROC_CATEGORY_CC;
    if (is_printable || allowed_controls.contains(character)) {
      escaped += character;
    } else {
      for (const uint8_t byte : character) escaped += fmt::format("\\x{:02x}", byte);
    }
    text.remove_prefix(character.size());
  }
  return escaped;
}

void print_diagnostic(std::string_view text) {
  std::fputs((escape_controls(text) + '\n').c_str(), stderr);
}

void draw_status_line(std::string_view text) {
  std::fputs(fmt::format("\r{}\x1b[K", escape_controls(text)).c_str(), stderr);
}

void set_log_format() {
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<EscapedMessageFlag>('*').set_pattern("%Y-%m-%d %T %^%l%$ %*");
  spdlog::set_formatter(std::move(formatter));
}

}  // namespace treadle
