treadle_library(cpu treadle_exec hwy::hwy)

# The targets left are AVX-512 with and without VNNI, AVX2, NEON and a baseline. The others would
# compile to the same code.
target_compile_definitions(treadle_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_NEON_BF16|HWY_ALL_SVE)")
