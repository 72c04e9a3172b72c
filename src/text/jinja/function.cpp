#include "text/jinja/function.h"

#include <algorithm>

#include "base/error.h"

namespace treadle::jinja {
namespace {

class Function : public Object {
 public:
  Function(Builtin builtin, Value self) : builtin_(builtin), self_(std::move(self)) {}

  std::string_view type_name() const override { return "function"; }
  bool callable() const override { return true; }
  Value call(const Arguments& arguments) const override { return builtin_(self_, arguments); }
  int depth() const override { return self_.depth() + 1; }

 private:
  Builtin builtin_;
  Value self_;
};

}  // namespace

void Arguments::bind(std::span<const Parameter> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) {
    fail<InvalidArgument>("expected at most {} arguments, found {}", parameters.size(),
                          positional.size());
  }
  std::ranges::copy(positional, values.begin());
  const auto rest = parameters.subspan(positional.size());
  for (const auto& [name, value] : named.entries()) {
    if (std::ranges::find(rest, name.as_view(), &Parameter::name) == rest.end()) {
      fail<InvalidArgument>("unexpected argument '{}'", name.as_view());
    }
  }
  for (size_t i = positional.size(); i < parameters.size(); ++i) {
    values[i] = named.get(parameters[i].name);
    if (values[i].is_defined()) continue;
    if (!parameters[i].fallback) fail<InvalidArgument>("missing argument '{}'", parameters[i].name);
    values[i] = *parameters[i].fallback;
  }
}

Value make_function(Builtin builtin, Value self) {
  return {std::make_shared<Function>(builtin, std::move(self))};
}

}  // namespace treadle::jinja
