#include "text/jinja/json.h"

#include <nlohmann/json.hpp>

#include "text/jinja/limits.h"

namespace treadle::jinja {
namespace {

using Json = nlohmann::ordered_json;

Value convert(const Json& json, Origin origin, int depth) {
  count_json_value();
  if (json.is_structured()) check_depth(depth + 1, kMaxValueDepth);
  if (json.is_object()) {
    Dict dict;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      count_json_value();
      dict.set(Text(key, origin), convert(item, origin, depth + 1));
    }
    return dict;
  }
  if (json.is_array()) {
    List list;
    for (const Json& item : json) list.add(convert(item, origin, depth + 1));
    return list;
  }
  if (json.is_string()) return Text(json.get_ref<const std::string&>(), origin);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  return None{};
}

/// Builds values from the parser's events, because filling an ordered_json is quadratic in the
/// number of keys.
class Builder {
 public:
  explicit Builder(Origin origin) : origin_(origin) {}
  Value result() const { return open_[0].items[0]; }

  bool null() { return add(None{}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(Integer{value}); }
  bool number_unsigned(uint64_t value) { return add(Integer{value}); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(const std::string& text) { return add(Text(text, origin_)); }
  bool key(const std::string& text) { return string(text); }
  bool binary(const Json::binary_t&) { return false; }
  bool parse_error(size_t, const std::string&, const std::exception&) { return false; }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() { return add(close()); }

  bool start_array(size_t) {
    open_.emplace_back();
    return open_.size() <= kMaxValueDepth + 1;
  }

  bool end_object() {
    const List list = close();
    Dict dict;
    for (size_t i = 0; i < list.items.size(); i += 2) dict.set(list.items[i], list.items[i + 1]);
    return add(std::move(dict));
  }

 private:
  bool add(Value value) {
    count_json_value();
    open_.back().items.push_back(std::move(value));
    return open_.back().items.size() <= kMaxListItems;
  }

  List close() {
    List list = std::move(open_.back());
    open_.pop_back();
    return list;
  }

  Origin origin_;
  /// The items of each open array or object, keys included, below a list for the result.
  std::vector<List> open_ = std::vector<List>(1);
};

}  // namespace

Value from_json(const Json& json, Origin origin) { return convert(json, origin, 0); }

Value parse_json(std::string_view text, Origin origin) {
  Builder builder(origin);
  return text.size() <= kMaxTextBytes && Json::sax_parse(text, &builder) ? builder.result()
                                                                         : Value();
}

}  // namespace treadle::jinja
