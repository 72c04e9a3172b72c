include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# treadle_installable(TARGET...): links them as they will be installed. Editing the search path
# afterwards would leave an empty entry before the toolchain's, and that means the current folder.
function(treadle_installable)
  set(rpath ${CMAKE_BUILD_RPATH})
  if(TREADLE_MLX)
    # INSTALL_RPATH_USE_LINK_PATH omits directories inside the source tree, such as .env.
    cmake_path(GET MLX_LIBRARY PARENT_PATH mlx_library_directory)
    list(APPEND rpath ${mlx_library_directory})
  endif()
  set_target_properties(${ARGN} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${rpath}" INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

treadle_installable(treadle treadle_shared)
install(TARGETS treadle COMPONENT program)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)
install(TARGETS treadle_shared EXPORT treadle LIBRARY FILE_SET HEADERS)
install(EXPORT treadle NAMESPACE treadle:: FILE treadleConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(treadleConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/treadleConfigVersion.cmake DESTINATION ${package_folder})
