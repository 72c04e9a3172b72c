treadle_library(exec treadle_model)
