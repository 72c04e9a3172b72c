#include <algorithm>

#include "text/grammar/schema.h"
#include "text/grammar/schema_index.h"
#include "text/reply/arguments.h"
#include "text/reply/call_reader.h"

namespace treadle {
namespace {

using grammar::Json;
using Kind = ReplyDelta::Kind;

constexpr std::string_view kOpenFunction = "<function=";
constexpr std::string_view kCloseFunction = "</function>";
constexpr std::string_view kOpenParameter = "<parameter=";
/// The line break is optional.
constexpr std::string_view kCloseParameter = "\n</parameter>";
/// What precedes the call's closing tag if the model has left its last parameter open.
constexpr std::string_view kAbruptEnd = "\n</function>\n";

class XmlCall final : public CallReader {
 public:
  explicit XmlCall(std::shared_ptr<const Json> tools) : tools_(std::move(tools)) {}

  size_t read(std::string_view text, Deltas& out) override {
    size_t count = 0;
    while (count < text.size() && !over_) read_byte(text[count++], out);
    if (place_ == Place::value && streams()) release(undecided(), out);
    return count;
  }

  void complete(Deltas& out) override {
    if (place_ == Place::value) end_value(kAbruptEnd.size(), out);
    if (begun_) end_call(out);
  }

  std::string close(Deltas& out) override {
    if (!begun_) return std::move(held_);
    if (place_ == Place::value) release(0, out);
    return "";
  }

  bool in_string() const override { return place_ == Place::value && !held_.ends_with(kAbruptEnd); }

 private:
  enum class Place { name, between, key, value };

  void read_byte(char byte, Deltas& out) {
    if (std::exchange(skips_newline_, false) && byte == '\n') return;
    held_ += byte;
    switch (place_) {
      case Place::name:
        return read_name(byte, out);
      case Place::between:
        if (held_.ends_with(kCloseFunction)) end_call(out);
        if (held_.ends_with(kOpenParameter)) enter(Place::key);
        return;
      case Place::key:
        if (byte == '>') begin_value(out);
        return;
      case Place::value:
        if (held_.ends_with(kCloseParameter.substr(1))) {
          end_value(kCloseParameter.size() - (held_.ends_with(kCloseParameter) ? 0 : 1), out);
        }
    }
  }

  void read_name(char byte, Deltas& out) {
    if (matched_ < kOpenFunction.size()) {
      if (matched_ > 0 || kWhiteSpace.find(byte) == kWhiteSpace.npos) {
        over_ = byte != kOpenFunction[matched_++];
      }
      return;
    }
    if (byte != '>' && byte != '\n') return;
    const std::string_view name = tag_text(held_.find('=') + 1);
    over_ = name.empty();
    if (over_) return;
    begun_ = true;
    out.add(Kind::call, name);
    out.add(Kind::arguments, "{");
    if (const Json* schema = schema_of(name)) schema_.emplace(*schema);
    enter(Place::between);
  }

  const Json* schema_of(std::string_view name) const {
    if (!tools_) return nullptr;
    for (const Json& tool : *tools_) {
      const Json& function = tool.at("function");
      if (function.at("name") == name && function.contains("parameters")) {
        return &function["parameters"];
      }
    }
    return nullptr;
  }

  /// From `first` up to the byte that has just closed a tag.
  std::string_view tag_text(size_t first) const {
    return trimmed(std::string_view(held_).substr(first, held_.size() - 1 - first));
  }

  void begin_value(Deltas& out) {
    const std::string key(tag_text(0));
    types_ = schema_ ? parameter_types(*schema_, key) : grammar::types::kAll;
    out.add(Kind::arguments, std::exchange(separator_, ", ") + ('"' + escaped(key)) + "\": ");
    if (streams()) out.add(Kind::arguments, "\"");
    enter(Place::value);
    skips_newline_ = true;
  }

  /// A value that can only be a string goes out as it comes. Any other waits for its end.
  bool streams() const { return (types_ & ~grammar::types::kString) == 0; }

  /// How many of the last bytes may prove to close the value.
  size_t undecided() const {
    for (size_t count = std::min(held_.size(), kAbruptEnd.size()); count > 0; --count) {
      const std::string_view tail = std::string_view(held_).substr(held_.size() - count);
      for (const std::string_view end : {kCloseParameter, kCloseParameter.substr(1), kAbruptEnd}) {
        if (end.starts_with(tail)) return count;
      }
    }
    return 0;
  }

  void release(size_t kept, Deltas& out) {
    const std::string_view text(held_.data(), held_.size() - kept);
    out.add(Kind::arguments, streams() ? escaped(text) : typed_value(text, types_));
    held_.erase(0, text.size());
  }

  void end_value(size_t tag_length, Deltas& out) {
    release(tag_length, out);
    if (streams()) out.add(Kind::arguments, "\"");
    enter(Place::between);
  }

  void end_call(Deltas& out) {
    out.add(Kind::arguments, "}");
    over_ = true;
  }

  void enter(Place place) {
    place_ = place;
    held_.clear();
  }

  std::shared_ptr<const Json> tools_;
  std::optional<grammar::SchemaIndex> schema_;
  Place place_ = Place::name;
  std::string held_;    ///< What has been read in this place, and not given out.
  size_t matched_ = 0;  ///< Of the function's opening tag.
  bool skips_newline_ = false;
  const char* separator_ = "";
  int types_ = 0;  ///< Of the value being read.
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(std::shared_ptr<const Json> tools) {
  return std::make_unique<XmlCall>(std::move(tools));
}

}  // namespace treadle
