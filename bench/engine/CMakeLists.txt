file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(engine_bench ${sources})
target_link_libraries(engine_bench PRIVATE
  treadle_engine treadle_backend treadle_families CLI11::CLI11 nlohmann_json::nlohmann_json)
