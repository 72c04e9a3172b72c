#pragma once

#include "text/jinja/function.h"
#include "text/jinja/sequence.h"
#include "text/jinja/value.h"

namespace treadle::jinja {

/// The one thing that a template can change.
class Namespace : public Object {
 public:
  explicit Namespace(Dict attributes) : attributes_(std::move(attributes)) {}
  /// Throws InvalidArgument if `value` is something else.
  static Namespace& from(const Value& value);

  std::string_view type_name() const override { return "namespace"; }
  Value attribute(const Value& name) const override;
  void set(const Value& name, Value value) { attributes_.set(name, std::move(value)); }

 private:
  Dict attributes_;
};

/// The variable `loop`.
class Loop : public Object {
 public:
  explicit Loop(Sequence items) : items_(std::move(items)) {}

  std::string_view type_name() const override { return "loop"; }
  Value attribute(const Value& name) const override;
  int depth() const override { return items_.list.depth() + 1; }
  void advance() { ++index_; }

 private:
  Sequence items_;
  size_t index_ = 0;
};

/// Python's dict(...).
Dict make_dict(const Arguments& arguments);

}  // namespace treadle::jinja
