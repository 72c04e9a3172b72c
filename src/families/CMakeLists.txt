treadle_library(families treadle_model)
# These loops touch every weight at load, and GCC vectorises them only so.
set_source_files_properties(gguf/blocks.cpp storage/decoders.cpp storage/quantize.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
