treadle_test(api treadle_api)
