find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# The stable ABI begins at Python 3.12. An older one gets a module for its own version.
nanobind_add_module(treadle_python STABLE_ABI NB_SUPPRESS_WARNINGS
  native/module.cpp native/ops.cpp native/spdlog.cpp)
set_target_properties(treadle_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY treadle)
target_compile_definitions(treadle_python PRIVATE TREADLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(treadle_python PRIVATE treadle_local treadle_backend)
if(NOT APPLE)
  # An older C++ runtime may be in the process already, so the module has a private one.
  target_link_options(treadle_python PRIVATE -static-libstdc++
    LINKER:--as-needed,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
endif()

# With these links, the package can be imported from this folder of the build.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} treadle/*.py)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/treadle)
foreach(file ${files})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${CMAKE_CURRENT_BINARY_DIR}/${file} SYMBOLIC)
endforeach()

if(SKBUILD)
  treadle_installable(treadle_python)
  install(TARGETS treadle_python DESTINATION treadle COMPONENT wheel)
  install(TARGETS treadle DESTINATION treadle/bin COMPONENT wheel)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND \"${Python_EXECUTABLE}\"
    \"${PROJECT_SOURCE_DIR}/tools/bundle.py\" \"$ENV{TREADLE_PREFIX}\"
    \"\${CMAKE_INSTALL_PREFIX}/treadle\")" COMPONENT wheel)
endif()
