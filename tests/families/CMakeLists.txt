treadle_test(families treadle_families)
target_compile_definitions(families_test PRIVATE BENCH_MODELS="${PROJECT_SOURCE_DIR}/bench/models")
