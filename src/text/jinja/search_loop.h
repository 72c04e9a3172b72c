#pragma once

#include "text/jinja/syntax.h"

namespace treadle::jinja {

/// Whether `loop` only tests if any item satisfies a condition:
///
///     {% for x in items %}{% if CONDITION %}{% set ns.found = CONSTANT %}{% endif %}{% endfor %}
///
/// CONDITION reads no variable but `x` and calls nothing, so its results can be memoised. Running
/// the assignments once has the same effect as running them for every match.
bool is_search_loop(const Statement& loop);

}  // namespace treadle::jinja
