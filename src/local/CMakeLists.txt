# It names no back end, so that the tests can link a scripted one.
treadle_library(local treadle_server treadle_families)
