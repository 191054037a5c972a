file(GLOB sources CONFIGURE_DEPENDS *_fuzz.cpp)

# Only the rooms that read untrusted bytes record coverage: it would slow the kernels' tests down.
set(parsers quern_gguf quern_text quern_models quern_hub)
if(QUERN_SANITIZE MATCHES address)
  set_property(TARGET ${parsers} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()

add_custom_target(fuzzers)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM target)
  string(REGEX REPLACE "_fuzz$" "" name ${target})
  if(QUERN_SANITIZE MATCHES address)
    add_executable(${target} ${source})
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    add_test(NAME fuzz.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:${target}> ${name})
    # The script bounds the run itself.
    set_tests_properties(fuzz.${name} PROPERTIES LABELS fuzz TIMEOUT 1000000)
  else()
    # Other builds have no libFuzzer to link, but clang-tidy needs the compile command.
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE ${parsers})
  add_dependencies(fuzzers ${target})
endforeach()
