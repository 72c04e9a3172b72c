// xgrammar is given EBNF alone, so its other front ends, which are half of its code, are not built.
// These take the place of their entry points.

#include <cstdlib>

#include "json_schema_converter.h"
#include "lark_converter.h"
#include "structural_tag.h"

// NOLINTBEGIN(performance-unnecessary-value-param)
namespace xgrammar {

Grammar JSONSchemaToGrammar(const std::string&, bool, std::optional<int>,
                            std::optional<std::pair<std::string, std::string>>, bool,
                            std::optional<int>, bool, JSONFormat, std::vector<std::string>) {
  std::abort();
}

Grammar LarkToGrammar(const std::string&, const std::optional<TokenizerInfo>&,
                      const std::vector<NamedGrammar>&) {
  std::abort();
}

Result<Grammar, StructuralTagError> StructuralTagToGrammar(const std::string&,
                                                           const std::optional<TokenizerInfo>&) {
  std::abort();
}

}  // namespace xgrammar
// NOLINTEND(performance-unnecessary-value-param)
