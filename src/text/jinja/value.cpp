#include "text/jinja/value.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/limits.h"

namespace treadle::jinja {

Value::Value(Text text) : data_(std::make_shared<Text>(std::move(text))) {
  spend_bytes(sizeof(Text));
}

Value::Value(List list) {
  spend_bytes(sizeof(List) + list.items.size() * sizeof(Value));
  list.depth = 1;
  list.string_index.reset();
  for (const Value& item : list.items) list.depth = std::max(list.depth, item.depth() + 1);
  check_depth(list.depth, kMaxValueDepth);
  data_ = std::make_shared<List>(std::move(list));
}

Value::Value(Dict dict) {
  spend_bytes(sizeof(Dict) + dict.entries().size_bytes());
  check_depth(dict.depth(), kMaxValueDepth);
  data_ = std::make_shared<const Dict>(std::move(dict));
}

Value::Value(std::shared_ptr<Object> object) : data_(std::move(object)) {
  check_depth(depth(), kMaxValueDepth);
}

Value Value::undefined(const Value& name) {
  Value value;
  if (name.is(Type::text)) value.data_ = Undefined{std::get<std::shared_ptr<Text>>(name.data_)};
  return value;
}

Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

bool Value::is_generator() const {
  return is(Type::list) && as_list().kind == List::Kind::generator;
}

bool Value::truthy() const {
  switch (type()) {
    case Type::undefined:
    case Type::none:
      return false;
    case Type::boolean:
    case Type::integer:
      return as_integer() != 0;
    case Type::real:
      return as_real() != 0;
    case Type::text:
      return !as_text().empty();
    case Type::list:
      return is_generator() || !as_list().items.empty();
    case Type::dict:
      return !as_dict().entries().empty();
    default:
      return true;
  }
}

std::string_view Value::type_name() const {
  constexpr std::string_view kNames[] = {"undefined", "none", "bool", "int",
                                         "float",     "str",  "list", "dict"};
  constexpr std::string_view kListNames[] = {"list", "tuple", "generator"};
  if (is(Type::object)) return as_object().type_name();
  return is(Type::list) ? kListNames[static_cast<int>(as_list().kind)] : kNames[data_.index()];
}

int Value::depth() const {
  if (is(Type::list)) return as_list().depth;
  if (is(Type::dict)) return as_dict().depth();
  return is(Type::object) ? as_object().depth() : 0;
}

Integer Value::as_integer() const {
  if (is(Type::boolean)) return std::get<bool>(data_);
  if (!is(Type::integer)) fail_expected("an integer");
  return std::get<Integer>(data_);
}

double Value::as_real() const {
  if (!is_number()) fail_expected("a number");
  return is(Type::real) ? std::get<double>(data_) : static_cast<double>(as_integer());
}

const List& Value::as_list() const {
  if (!is(Type::list)) fail_expected("a list");
  return *std::get<std::shared_ptr<List>>(data_);
}

const Dict& Value::as_dict() const {
  if (!is(Type::dict)) fail_expected("a dict");
  return *std::get<std::shared_ptr<const Dict>>(data_);
}

Object& Value::as_object() const {
  if (!is(Type::object)) fail_expected("a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

void Value::append_text(const Text& suffix) {
  if (std::get<std::shared_ptr<Text>>(data_).use_count() > 1) {
    *this = as_text().slice(0, as_text().size());
  }
  std::get<std::shared_ptr<Text>>(data_)->append(suffix);
}

void Value::append_items(const List& suffix) {
  if (std::get<std::shared_ptr<List>>(data_).use_count() > 1) *this = List(as_list());
  List& list = *std::get<std::shared_ptr<List>>(data_);
  spend_bytes(suffix.items.size() * sizeof(Value));
  for (const Value& item : suffix.items) list.add(item);
  list.depth = std::max(list.depth, suffix.depth);
}

void Value::fail_expected(std::string_view expected) const {
  if (const auto* undefined = std::get_if<Undefined>(&data_); undefined && undefined->name) {
    fail<InvalidArgument>("'{}' is undefined", undefined->name->view());
  }
  fail<InvalidArgument>("expected {}, found {}", expected, type_name());
}

bool operator==(const Value& left, const Value& right) {
  spend(1);
  if (left.is_integral() && right.is_integral()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() == right.as_real();
  if (left.type() != right.type()) return false;
  switch (left.type()) {
    case Type::text:
      return left.as_text().size() == right.as_text().size() &&
             left.as_text().matches_at(right.as_text(), 0) &&
             right.as_text().matches_at(left.as_text(), 0);
    case Type::list:
      return left.as_list().kind == right.as_list().kind &&
             left.as_list().items == right.as_list().items;
    case Type::dict:
      return left.as_dict().entries().size() == right.as_dict().entries().size() &&
             std::ranges::all_of(left.as_dict().entries(), [&](const Dict::Entry& entry) {
               const Value* other = right.as_dict().find(entry.first);
               return other && *other == entry.second;
             });
    case Type::object:
      return &left.as_object() == &right.as_object();
    default:
      return true;
  }
}

void List::add(Value item) {
  if (items.size() >= kMaxListItems) {
    fail<InvalidArgument>("a list is longer than {} items", kMaxListItems);
  }
  items.push_back(std::move(item));
}

bool List::contains(const Value& item) const {
  constexpr size_t kMaxUnindexedItems = 32;
  if (items.size() <= kMaxUnindexedItems || !item.is(Type::text)) {
    return std::ranges::contains(items, item);
  }
  if (!string_index) string_index = std::make_shared<StringIndex>();
  auto& [strings, item_count] = *string_index;
  for (; item_count < items.size(); ++item_count) {
    spend_bytes(sizeof(std::string_view) + 4 * sizeof(void*));  // A tree node.
    if (items[item_count].is(Type::text)) strings.insert(items[item_count].as_view());
  }
  spend_bytes(item.as_text().size());
  return strings.contains(item.as_view());
}

Value make_tuple(Value first, Value second) {
  return List{{std::move(first), std::move(second)}, List::Kind::tuple};
}

Dict::Dict(std::initializer_list<Entry> entries) {
  for (const auto& [key, value] : entries) set(key, value);
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key);
  return position < entries_.size() ? &entries_[position].second : nullptr;
}

Value Dict::get(std::string_view key) const {
  const size_t position = position_of_text(key);
  return position < entries_.size() ? entries_[position].second : Value();
}

void Dict::set(const Value& key, Value value) {
  depth_ = std::max({depth_, key.depth() + 1, value.depth() + 1});
  const size_t position = position_of(key);
  if (position < entries_.size()) {
    entries_[position].second = std::move(value);
    return;
  }
  entries_.emplace_back(key, std::move(value));
  if (position >= kUnindexedEntries && key.is(Type::text)) index_[key.as_view()] = position;
}

Dict Dict::copy_without(std::string_view key) const {
  Dict copy;
  for (const auto& [name, value] : entries_) {
    if (!name.is(Type::text) || name.as_view() != key) copy.set(name, value);
  }
  return copy;
}

void Dict::clear() {
  entries_.clear();
  index_.clear();
  depth_ = 1;
}

size_t Dict::position_of(const Value& key) const {
  if (key.is(Type::text)) return position_of_text(key.as_view());
  return std::ranges::find(entries_, key, &Entry::first) - entries_.begin();
}

size_t Dict::position_of_text(std::string_view key) const {
  if (key.size() >= kBytesPerOperation) spend_bytes(key.size());
  for (size_t i = 0; i < std::min(entries_.size(), kUnindexedEntries); ++i) {
    if (entries_[i].first.is(Type::text) && entries_[i].first.as_view() == key) return i;
  }
  if (index_.empty()) return entries_.size();
  const auto found = index_.find(key);
  return found == index_.end() ? entries_.size() : found->second;
}

Value Object::call(const Arguments&) const {
  fail<InvalidArgument>("expected a function, found {}", type_name());
}

}  // namespace treadle::jinja
