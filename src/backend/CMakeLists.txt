add_library(treadle_backend STATIC devices.cpp paged_attention.cpp sampling.cpp)

add_subdirectory(cpu)
target_link_libraries(treadle_backend PUBLIC treadle_cpu)

if(TREADLE_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(treadle_backend PUBLIC treadle_cuda)
  target_compile_definitions(treadle_backend PUBLIC TREADLE_CUDA)
endif()

if(TREADLE_MLX)
  add_subdirectory(mlx)
  target_link_libraries(treadle_backend PUBLIC treadle_mlx)
  set_source_files_properties(devices.cpp PROPERTIES COMPILE_DEFINITIONS TREADLE_MLX)
endif()
