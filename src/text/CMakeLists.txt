treadle_library(text treadle_base nlohmann_json::nlohmann_json simdjson::simdjson utf8proc::utf8proc PkgConfig::pcre2)
target_link_libraries(treadle_text PRIVATE xgrammar)
