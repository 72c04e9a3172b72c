#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace treadle::jinja {

/// Wide enough for both the signed and the unsigned 64-bit numbers of JSON.
using Integer = __int128;

struct None {};
struct List;
class Dict;
class Object;
struct Arguments;

/// A Python value. It is immutable, and a copy shares its contents. The as_ functions throw
/// InvalidArgument if it is of another type.
class Value {
 public:
  enum class Type { undefined, none, boolean, integer, real, text, list, dict, object };

  Value() = default;
  Value(None) : data_(None{}) {}
  template <std::same_as<bool> T>
  Value(T value) : data_(value) {}
  Value(Integer value) : data_(value) {}
  Value(int value) : data_(Integer{value}) {}
  Value(size_t value) : data_(Integer{value}) {}
  Value(double value) : data_(value) {}
  Value(const char* text) : Value(Text(text)) {}
  Value(Text text);
  Value(List list);
  Value(Dict dict);
  Value(std::shared_ptr<Object> object);
  /// What looking up `name` gives when there is no such thing.
  static Value undefined(const Value& name);

  // Out of line: inlined, these are most of the engine's code.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  Type type() const { return static_cast<Type>(data_.index()); }
  bool is(Type type) const { return this->type() == type; }
  bool is_defined() const { return !is(Type::undefined); }
  /// As in Python, a bool is an integer, and an integer is a number.
  bool is_integral() const { return is(Type::boolean) || is(Type::integer); }
  bool is_number() const { return is_integral() || is(Type::real); }
  bool is_generator() const;
  bool truthy() const;
  /// Python's name for the type.
  std::string_view type_name() const;
  /// How many containers deep it is.
  int depth() const;

  Integer as_integer() const;
  double as_real() const;
  const Text& as_text() const {
    if (!is(Type::text)) fail_expected("a string");
    return *std::get<std::shared_ptr<Text>>(data_);
  }
  std::string_view as_view() const { return as_text().view(); }
  const List& as_list() const;
  const Dict& as_dict() const;
  Object& as_object() const;

  /// Concatenates in place when nothing shares the text, which keeps a + b + c + ... linear.
  void append_text(const Text& suffix);
  /// Likewise for a list.
  void append_items(const List& suffix);

  /// Throws InvalidArgument: `expected` was wanted, or else this is undefined.
  [[noreturn]] void fail_expected(std::string_view expected) const;

 private:
  struct Undefined {
    std::shared_ptr<const Text> name;
  };

  std::variant<Undefined, None, bool, Integer, double, std::shared_ptr<Text>, std::shared_ptr<List>,
               std::shared_ptr<const Dict>, std::shared_ptr<Object>>
      data_;
};

using Type = Value::Type;

/// Python's ==.
bool operator==(const Value& left, const Value& right);

struct List {
  /// A generator, which is what map and select give, is always true and has no length or index.
  enum class Kind { list, tuple, generator };

  /// Throws InvalidArgument past kMaxListItems.
  void add(Value item);
  /// Python's `in`. Only for a list that a Value holds.
  bool contains(const Value& item) const;

  std::vector<Value> items;
  Kind kind = Kind::list;
  /// Set when it becomes a Value.
  int depth = 0;

  /// The strings among the first `item_count` items.
  struct StringIndex {
    std::set<std::string_view> strings;
    size_t item_count = 0;
  };
  /// Built by `contains` for a long list. A list is never shared between threads.
  mutable std::shared_ptr<StringIndex> string_index;
};

Value make_tuple(Value first, Value second);

/// Keeps its keys in the order they were first set.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  Dict() = default;
  Dict(std::initializer_list<Entry> entries);

  std::span<const Entry> entries() const { return entries_; }
  /// Null if there is no such key.
  const Value* find(const Value& key) const;
  /// The value of a string key, or undefined.
  Value get(std::string_view key) const;
  void set(const Value& key, Value value);
  /// A copy without the string key `key`.
  Dict copy_without(std::string_view key) const;
  void clear();
  int depth() const { return depth_; }

 private:
  static constexpr size_t kUnindexedEntries = 16;

  /// These give the number of entries if there is no such key.
  size_t position_of(const Value& key) const;
  size_t position_of_text(std::string_view key) const;

  std::vector<Entry> entries_;
  /// The string keys after the first kUnindexedEntries. Ordered, because a request could choose
  /// keys that collide in a hash table.
  std::map<std::string_view, size_t> index_;
  int depth_ = 1;
};

/// A function, a macro, a namespace or a loop.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  /// Undefined if there is none.
  virtual Value attribute(const Value& name) const { return Value::undefined(name); }
  virtual bool callable() const { return false; }
  virtual Value call(const Arguments& arguments) const;
  /// One more than the depth of the values that it owns.
  virtual int depth() const { return 0; }
};

}  // namespace treadle::jinja
