treadle_library(format treadle_base nlohmann_json::nlohmann_json OpenSSL::SSL)
set_source_files_properties(hub/http.cpp PROPERTIES COMPILE_DEFINITIONS CPPHTTPLIB_OPENSSL_SUPPORT)
if(APPLE) # Certificates come from OpenSSL there too, so no framework is linked.
  target_compile_definitions(treadle_format PRIVATE CPPHTTPLIB_DISABLE_MACOSX_AUTOMATIC_ROOT_CERTIFICATES)
endif()
# These loops touch every weight at load, and GCC vectorises them only so.
set_source_files_properties(packed_words.cpp tensor.cpp PROPERTIES COMPILE_OPTIONS -O3)
