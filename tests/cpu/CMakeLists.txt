treadle_test(cpu treadle_cpu)
