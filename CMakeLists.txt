cmake_minimum_required(VERSION 4.4)
project(treadle VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "GCC 16 or later is required; ${CMAKE_CXX_COMPILER} is version "
    "${CMAKE_CXX_COMPILER_VERSION}. `./run build` installs it.")
endif()

option(TREADLE_CUDA "Build the CUDA back end if a CUDA compiler is found" ON)
option(TREADLE_MLX "Build the MLX back end" ${APPLE})
option(TREADLE_TESTS "Build the tests, examples and benchmarks" ON)
option(TREADLE_PYTHON "Build the Python module" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# A copied folder finds its libraries in lib/ beside bin/.
set(CMAKE_BUILD_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../lib")

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/xgrammar.cmake)

foreach(folder base format model families exec cache schedule text engine server local backend api)
  add_subdirectory(src/${folder})
endforeach()
add_subdirectory(apps)
include(cmake/install.cmake)

if(TREADLE_PYTHON)
  add_subdirectory(python)
endif()

if(TREADLE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
