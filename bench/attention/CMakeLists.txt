if(TREADLE_CUDA)
  add_executable(attention_bench main.cpp)
  target_link_libraries(attention_bench PRIVATE treadle_backend)
endif()
