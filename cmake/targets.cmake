add_library(treadle_options INTERFACE)
target_include_directories(treadle_options INTERFACE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
# No implicit fused multiply-adds: the bits of a result must not depend on what was inlined where.
target_compile_options(treadle_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xfatbin=-compress-all --expt-relaxed-constexpr>)

# treadle_library(NAME LIBRARY...): the target treadle_NAME, from every source under this folder.
function(treadle_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  if(sources)
    add_library(treadle_${name} STATIC ${sources})
    target_link_libraries(treadle_${name} PUBLIC treadle_options ${ARGN})
  else()
    add_library(treadle_${name} INTERFACE)
    target_link_libraries(treadle_${name} INTERFACE treadle_options ${ARGN})
  endif()
endfunction()

# treadle_test(NAME LIBRARY...): the test program NAME_test, from the sources in this folder.
function(treadle_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_link_libraries(${name}_test PRIVATE GTest::gmock_main ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200)
endfunction()
