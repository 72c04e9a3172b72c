#include "text/jinja/objects.h"

#include <ctime>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace treadle::jinja {
namespace {

Value cycle(const Value& index, const Arguments& arguments) {
  if (arguments.positional.empty()) fail<InvalidArgument>("loop.cycle has nothing to cycle");
  return arguments.positional[index.as_integer() % arguments.positional.size()];
}

Value range(const Value&, const Arguments& arguments) {
  return Sequence{.indices = resolve_range(arguments)}.to_list();
}

Value raise_exception(const Value&, const Arguments& arguments) {
  fail<InvalidArgument>("{}", to_string(arguments.bind({{"message"}})[0]).as_view());
}

Value strftime_now(const Value&, const Arguments& arguments) {
  const auto [format] = arguments.bind({{"format"}});
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char buffer[1024];
  const size_t size =
      std::strftime(buffer, sizeof buffer, std::string(format.as_view()).c_str(), &local);
  return Text({buffer, size}, format.as_text().origin());
}

}  // namespace

Namespace& Namespace::from(const Value& value) {
  auto* found = value.is(Type::object) ? dynamic_cast<Namespace*>(&value.as_object()) : nullptr;
  if (!found) value.fail_expected("a namespace");
  return *found;
}

Value Namespace::attribute(const Value& name) const {
  const Value* value = attributes_.find(name);
  return value ? *value : Value::undefined(name);
}

Value Loop::attribute(const Value& name) const {
  const std::string_view key = name.as_view();
  if (key == "index0") return index_;
  if (key == "index") return index_ + 1;
  if (key == "first") return index_ == 0;
  if (key == "last") return index_ + 1 == items_.size();
  if (key == "length") return items_.size();
  if (key == "revindex") return items_.size() - index_;
  if (key == "revindex0") return items_.size() - index_ - 1;
  if (key == "previtem" && index_ > 0) return items_[index_ - 1];
  if (key == "nextitem" && index_ + 1 < items_.size()) return items_[index_ + 1];
  if (key == "cycle") return make_function(cycle, index_);
  return Value::undefined(name);
}

Dict make_dict(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : Items(source.is(Type::dict) ? pairs_of(source.as_dict()) : source)) {
      if (length_of(pair) != 2) pair.fail_expected("a key and a value");
      dict.set(item_of(pair, 0), item_of(pair, 1));
    }
  }
  for (const auto& [name, value] : arguments.named.entries()) dict.set(name, value);
  return dict;
}

Value find_global(const Value& name) {
  static const Builtins kGlobals = {
      {"dict", [](const Value&, const Arguments& in) -> Value { return make_dict(in); }},
      {"raise_exception", raise_exception},
      {"range", range},
      {"strftime_now", strftime_now},
  };
  const auto found = kGlobals.find(name.as_view());
  return found == kGlobals.end() ? Value::undefined(name) : make_function(found->second);
}

}  // namespace treadle::jinja
