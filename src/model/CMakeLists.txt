treadle_library(model treadle_format)
