# Everything but the back ends, so that the tests can link a scripted one in their place.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_commands OBJECT ${sources})
target_compile_definitions(treadle_commands PRIVATE TREADLE_VERSION="${PROJECT_VERSION}")
target_include_directories(treadle_commands SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
target_link_libraries(treadle_commands PUBLIC
  treadle_local CLI11::CLI11 PkgConfig::libedit)

add_executable(treadle)
target_link_libraries(treadle PRIVATE treadle_commands treadle_local treadle_backend)
