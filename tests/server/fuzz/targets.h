#pragma once

#include <string_view>

namespace treadle::test {

/// Gives any bytes to the parser that a folder of seeds is named for. Returns whether they were
/// accepted; throws if a property of that parser fails to hold.
bool fuzz(std::string_view target, std::string_view input);

}  // namespace treadle::test
