treadle_library(server treadle_engine OpenSSL::Crypto)
target_include_directories(treadle_server SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})

# The page's files are built into the program.
foreach(type html css js)
  file(READ page/page.${type} ${type})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${type})
endforeach()
file(CONFIGURE OUTPUT page_files.h @ONLY CONTENT [[
constexpr char kPageHtml[] = R"page(@html@)page";
constexpr char kPageCss[] = R"page(@css@)page";
constexpr char kPageJs[] = R"page(@js@)page";
]])
set_source_files_properties(page.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
