treadle_test(cache treadle_cache)
