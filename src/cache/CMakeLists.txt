treadle_library(cache treadle_exec)
