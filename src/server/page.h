#pragma once

#include <optional>
#include <string_view>

#include "server/service.h"

namespace treadle {

/// The file of the built-in page at this path, if there is one.
std::optional<HttpResponse> page_file(std::string_view path);

}  // namespace treadle
