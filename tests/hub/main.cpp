// Lets the Python tests call resolve_model: hub_driver MODEL REVISION MODE.
// Prints the folder as its last line.

#include <fmt/ranges.h>

#include <set>

#include "base/error.h"
#include "format/hub.h"

int main(int argc, char** argv) try {
  using namespace treadle;
  if (argc != 4) fail("usage: hub_driver MODEL REVISION all|config|headers|refuse");
  const std::string_view mode = argv[3];
  const auto before_weights = [&](const std::filesystem::path& folder, uint64_t weight_bytes) {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      names.insert(entry.path().filename());
    }
    fail("refused {} bytes beside {}", weight_bytes, fmt::join(names, " "));
  };
  HubOptions options{.revision = argv[2]};
  if (mode == "config") options.scope = FetchScope::config;
  if (mode == "headers") options.scope = FetchScope::headers;
  if (mode == "refuse") options.before_weights = before_weights;
  fmt::println("{}", resolve_model(argv[1], options).string());
  return 0;
} catch (const treadle::Error& error) {
  fmt::println(stderr, "{}", error.what());
  return 1;
}
