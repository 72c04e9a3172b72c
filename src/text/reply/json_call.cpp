#include "text/reply/json_call.h"

#include "text/jinja/json.h"

namespace treadle {
namespace {

/// Empty if `json` is not a string.
std::string unquote(std::string_view json) {
  const jinja::Value value = jinja::parse_json(json, jinja::Origin::request);
  return std::string(value.is(jinja::Type::text) ? value.as_view() : "");
}

}  // namespace

std::unique_ptr<JsonCall> JsonCall::named(std::string name) {
  auto call = std::make_unique<JsonCall>(true);
  call->name_ = std::move(name);
  call->depth_ = 1;
  call->field_ = Field::arguments;
  call->has_arguments_ = true;
  return call;
}

size_t JsonCall::read(std::string_view text, Deltas& out) {
  size_t count = 0;
  while (count < text.size() && !over_) {
    if (!begun_) held_ += text[count];
    read_byte(text[count++], out);
  }
  release(out);
  return count;
}

std::string JsonCall::close(Deltas& out) {
  if (field_ != Field::key) end_value();
  release(out);
  return begun_ ? "" : std::move(held_);
}

void JsonCall::read_byte(char byte, Deltas& out) {
  if (in_string_) {
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  } else if (depth_ <= 1 && (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t')) {
    return;
  } else if (depth_ == 0) {
    depth_ = 1;
    over_ = byte != '{';
    return;
  } else if (depth_ == 1 && field_ == Field::key && byte == ':') {
    end_key();
    return release(out);
  } else if (depth_ == 1 && (byte == ',' || byte == '}')) {
    end_value();
    over_ |= byte == '}';
    if (over_ && announced_ && !has_arguments_) arguments_ = "{}";
    return release(out);
  } else if (field_ == Field::key && byte != '"' && !begun_) {
    over_ = true;
  } else {
    in_string_ = byte == '"';
    if (byte == '{' || byte == '[') ++depth_;
    if ((byte == '}' || byte == ']') && depth_ > 1) --depth_;
  }
  streams_arguments_ |= field_ == Field::arguments && piece_.empty() && byte == '{';
  (field_ == Field::arguments && streams_arguments_ ? arguments_ : piece_) += byte;
}

void JsonCall::end_key() {
  const std::string key = unquote(std::exchange(piece_, {}));
  if (key == "name" && name_.empty()) {
    field_ = Field::name;
  } else if ((key == "arguments" || key == "parameters") && !has_arguments_) {
    field_ = Field::arguments;
    has_arguments_ = true;
  } else {
    field_ = Field::other;
    over_ = !announced_ && !begun_ && key != "type" && key != "id";
  }
}

void JsonCall::end_value() {
  if (field_ == Field::name) name_ = unquote(piece_);
  if (field_ == Field::arguments && !streams_arguments_) {
    // Some models quote the arguments, as OpenAI's API does.
    const std::string unquoted = piece_ == "null" || piece_ == "\"\"" ? "{}" : unquote(piece_);
    arguments_ = unquoted.empty() ? piece_ : unquoted;
  }
  piece_.clear();
  field_ = Field::key;
}

void JsonCall::release(Deltas& out) {
  if (!begun_ && !name_.empty() && (announced_ || has_arguments_)) {
    begun_ = true;
    out.add(ReplyDelta::Kind::call, name_);
  }
  if (begun_) out.add(ReplyDelta::Kind::arguments, std::exchange(arguments_, {}));
}

}  // namespace treadle
