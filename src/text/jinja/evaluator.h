#pragma once

#include "text/jinja/syntax.h"

// The Jinja of chat templates, set up as `transformers` sets up jinja2. What differs:
// - There is no include, import, extends or block, no recursive loop, and no *arguments.
// - range() and a dict's views are lists, and a generator can be read more than once.
// - `safe` does nothing, and a change of case maps one character to one, except for ß.
// - A macro takes surplus arguments even if it never reads varargs or kwargs.
// - The limits in limits.h.
namespace treadle::jinja {

/// Throws InvalidArgument, with the line, if the template fails on these variables or refuses them.
Text render(const Body& body, const Dict& variables);

}  // namespace treadle::jinja
