treadle_library(api treadle_local treadle_backend)

# What other projects link: one shared library, which asks nothing of them but C++20.
add_library(treadle_shared SHARED $<TARGET_OBJECTS:treadle_api> $<TARGET_OBJECTS:treadle_backend>)
add_library(treadle::treadle ALIAS treadle_shared)
set_target_properties(treadle_shared PROPERTIES
  OUTPUT_NAME treadle EXPORT_NAME treadle LINKER_LANGUAGE CXX
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(treadle_shared PRIVATE treadle_api)
if(APPLE)
  target_link_options(treadle_shared PRIVATE "LINKER:-exported_symbol,__Z*7treadle*")
else()
  target_link_options(treadle_shared PRIVATE
    LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  # A linker with a sysroot does not find the library's own dependencies, and has no need to.
  target_link_options(treadle_shared INTERFACE LINKER:--allow-shlib-undefined)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # A program built by an older GCC loads its own libstdc++ first. All that this library needs from a
  # newer one is the implementation of atomic waits, so it has a private copy of that.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
    OUTPUT_VARIABLE runtime_archive OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_custom_command(OUTPUT atomic.o DEPENDS ${runtime_archive}
    COMMAND ${CMAKE_AR} x ${runtime_archive} atomic.o)
  target_sources(treadle_shared PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/atomic.o)
endif()
target_compile_features(treadle_shared INTERFACE cxx_std_20)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/treadle/*.h)
target_sources(treadle_shared INTERFACE
  FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include FILES ${headers})
