treadle_test(grammar treadle_engine treadle_test_executor xgrammar)

add_executable(grammar_driver driver/main.cpp)
target_include_directories(grammar_driver PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(grammar_driver PRIVATE -O1)
target_link_libraries(grammar_driver PRIVATE treadle_text GTest::gtest)
