add_library(fuzz_targets OBJECT fuzz/targets.cpp)
target_compile_options(fuzz_targets PRIVATE -O1)
target_link_libraries(fuzz_targets PUBLIC
  treadle_server treadle_families treadle_test_executor GTest::gtest)

treadle_test(server fuzz_targets treadle_server treadle_test_executor)
target_compile_definitions(server_test PRIVATE FUZZ_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/seeds")

# The treadle program, with a back end that generates what the end-to-end tests tell it to.
add_executable(treadle_scripted scripted/devices.cpp)
target_link_libraries(treadle_scripted PRIVATE treadle_commands treadle_test_executor)

# Only `./run fuzz` builds this: it needs Clang.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/main.cpp)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
