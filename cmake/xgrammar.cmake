# xgrammar's own build forces -Werror and link-time optimisation, so its sources are built here.
find_path(XGRAMMAR_SOURCE_DIR cpp/earley_parser.cc PATH_SUFFIXES src/xgrammar REQUIRED)

block()
  # What runs for every token of the vocabulary, and what runs once for a grammar.
  set(hot earley_parser grammar_compiler grammar_matcher)
  set(cold compiled_grammar fsm fsm_builder grammar grammar_builder grammar_functor grammar_parser
    grammar_printer regex_converter suffix_automata testing tokenizer_info
    support/logging support/recursion_guard)
  foreach(group hot cold)
    list(TRANSFORM ${group} REPLACE ".+" "${XGRAMMAR_SOURCE_DIR}/cpp/\\0.cc")
  endforeach()
  add_library(xgrammar STATIC ${hot} ${cold} ${CMAKE_CURRENT_LIST_DIR}/xgrammar_front_ends.cpp)
  # Inlining across the parser's functions offsets the cost of the instrumentation.
  set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -fno-semantic-interposition)
  set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS -O1)
endblock()

set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_compile_options(xgrammar PRIVATE
  -w -include ${CMAKE_CURRENT_LIST_DIR}/xgrammar_instrumentation.h)
target_include_directories(xgrammar PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${XGRAMMAR_SOURCE_DIR}/include ${XGRAMMAR_SOURCE_DIR}/3rdparty/dlpack/include
  PRIVATE ${XGRAMMAR_SOURCE_DIR}/cpp ${XGRAMMAR_SOURCE_DIR}/3rdparty/picojson)
