if(TREADLE_CUDA)
  treadle_test(cuda treadle_cuda)
endif()
