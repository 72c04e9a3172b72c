treadle_library(cuda treadle_exec CUDA::cudart_static)
