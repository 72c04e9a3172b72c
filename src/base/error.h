#pragma once

#include <fmt/format.h>

#include <utility>

#include "treadle/types.h"

namespace treadle {

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace treadle
