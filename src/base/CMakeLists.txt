treadle_library(base fmt::fmt spdlog::spdlog Threads::Threads hwy::hwy)
target_link_libraries(treadle_base PRIVATE
  nlohmann_json::nlohmann_json simdjson::simdjson utf8proc::utf8proc)
