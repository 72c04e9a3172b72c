treadle_test(chat treadle_text)

add_executable(chat_driver driver/main.cpp)
target_compile_options(chat_driver PRIVATE -O1)
target_link_libraries(chat_driver PRIVATE treadle_text)
