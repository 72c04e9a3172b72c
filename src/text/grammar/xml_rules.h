#pragma once

#include <string_view>

#include "text/grammar/rules.h"

namespace treadle::grammar {

/// The <parameter=KEY> elements that are read back as an object that satisfies a schema. Throws
/// InvalidArgument if the schema is malformed or cannot be enforced.
Symbol xml_rules(Rules& rules, std::string_view schema);

}  // namespace treadle::grammar
