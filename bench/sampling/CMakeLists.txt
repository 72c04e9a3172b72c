if(NOT TREADLE_CUDA)
  return()
endif()

add_executable(sampling_bench main.cu)
target_link_libraries(sampling_bench PRIVATE treadle_backend)

set(FLASHINFER_INCLUDE_DIR "" CACHE PATH "FlashInfer's headers, to time its sampler beside ours")
if(FLASHINFER_INCLUDE_DIR)
  # Compiled with FlashInfer's own options, not the project's.
  add_library(sampling_peer OBJECT flashinfer.cu)
  set_target_properties(sampling_peer PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_options(sampling_peer PRIVATE -use_fast_math --expt-relaxed-constexpr)
  target_include_directories(sampling_peer PRIVATE
    ${FLASHINFER_INCLUDE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(sampling_bench PRIVATE sampling_peer)
  target_compile_definitions(sampling_bench PRIVATE TREADLE_FLASHINFER)
endif()
