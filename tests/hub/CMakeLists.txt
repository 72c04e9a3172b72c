add_executable(hub_driver main.cpp)
target_link_libraries(hub_driver PRIVATE treadle_format)
