#include <cstdint>
#include <cstdlib>

#include "server/fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string_view target = std::getenv("TREADLE_FUZZ_TARGET");
  treadle::test::fuzz(target, {reinterpret_cast<const char*>(data), size});
  return 0;
}
