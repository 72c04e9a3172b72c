# A project of its own, to be built against an installed Treadle. The main build includes it too.
cmake_minimum_required(VERSION 3.23)
project(treadle_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(treadle 0.1 REQUIRED)
endif()

foreach(example ask operations packed_steps)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE treadle::treadle)
endforeach()
