add_executable(cpu_bench main.cpp)
target_link_libraries(cpu_bench PRIVATE treadle_cpu)
