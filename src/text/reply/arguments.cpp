#include "text/reply/arguments.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "text/grammar/checkpoint.h"
#include "text/grammar/schema.h"

namespace treadle {
namespace {

using grammar::Json;
using grammar::named_type;
using grammar::type_of;
using namespace grammar::types;

class TypeFinder {
 public:
  explicit TypeFinder(grammar::SchemaIndex& document) : document_(document) {}

  int of_property(const std::optional<std::string>& name) {
    return combine(document_.get_root(), [&](const Json& part) {
      const Json* properties = member(part, "properties");
      const Json* schema = properties && name ? member(*properties, *name) : nullptr;
      if (!schema) schema = member(part, "additionalProperties");
      return schema ? combine(*schema, std::bind_front(&TypeFinder::stated_types, this)) : kAll;
    });
  }

 private:
  const Json* member(const Json& object, std::string_view key) const {
    return document_.find_member(object, key);
  }

  int stated_types(const Json& part) const {
    const auto any_of = [&](std::string_view keyword, auto type) {
      const Json* list = member(part, keyword);
      if (!list) return kAll;
      grammar::charge_work(static_cast<int64_t>(list->size()));
      int types = 0;
      for (const Json& item : *list) types |= type(item);
      return types;
    };
    const Json* constant = member(part, "const");
    const int named =
        any_of("type", [](const Json& name) { return named_type(name).value_or(kAll); });
    return named & any_of("enum", type_of) & (constant ? type_of(*constant) : kAll);
  }

  /// What `own` says of a schema, and of those that it refers to or is made of.
  int combine(const Json& schema, const std::function<int(const Json&)>& own) {
    if (schema == false) return 0;
    if (!schema.is_object() || --visits_left_ < 0) return kAll;
    int types = own(schema);
    if (const Json* target = referent(schema)) types &= combine(*target, own);
    for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
      const Json* list = member(schema, keyword);
      if (!list) continue;
      grammar::charge_work(static_cast<int64_t>(list->size()));
      int some = 0, every = kAll;
      for (const Json& part : *list) {
        const int allowed = combine(part, own);
        some |= allowed;
        every &= allowed;
      }
      types &= keyword == "allOf" ? every : some;
    }
    return types;
  }

  const Json* referent(const Json& schema) const {
    const Json* reference = member(schema, "$ref");
    if (!reference || !reference->is_string()) return nullptr;
    return document_.find_reference(reference->get<std::string_view>());
  }

  grammar::SchemaIndex& document_;
  int visits_left_ = 512;
};

}  // namespace

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kWhiteSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

std::string escaped(std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  std::string json;
  for (const char byte : text) {
    if (const size_t index = kEscaped.find(byte); index != kEscaped.npos) {
      json += {'\\', kLetters[index]};
    } else if (static_cast<uint8_t>(byte) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      json += byte;
    }
  }
  return json;
}

int parameter_types(grammar::SchemaIndex& schema, const std::optional<std::string>& name) {
  const int types = TypeFinder(schema).of_property(name);
  return (types & kNumber) != 0 ? types | kNumber : types;
}

std::string typed_value(std::string_view text, int types) {
  std::string_view json = trimmed(text);
  for (const auto& [python, word] :
       {std::pair{"True", "true"}, {"False", "false"}, {"None", "null"}}) {
    if (json == python) json = word;
  }
  const char first = json.empty() ? '"' : json[0];
  const int type = first == '{'                                     ? kObject
                   : first == '['                                   ? kArray
                   : first == 'n'                                   ? kNull
                   : first == 't' || first == 'f'                   ? kBoolean
                   : first == '-' || (first >= '0' && first <= '9') ? kNumber
                                                                    : 0;
  // The reader would stop at a NUL, and not see what follows.
  if ((type & types) != 0 && json.find('\0') == json.npos && Json::accept(json)) {
    return std::string(json);
  }
  return '"' + escaped(text) + '"';
}

}  // namespace treadle
