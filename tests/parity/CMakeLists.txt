add_executable(parity_driver driver.cpp)
target_include_directories(parity_driver PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(parity_driver PRIVATE treadle_api)
