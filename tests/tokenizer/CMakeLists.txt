treadle_test(tokenizer treadle_text)

add_executable(tokenizer_driver driver/main.cpp)
target_link_libraries(tokenizer_driver PRIVATE treadle_text)
