# A program `fuzz_<name>` for each <name>_fuzzer.cpp. As a test, it only reads seeds/<name>/.
option(TESSERA_LIBFUZZER "Link the fuzzers with libFuzzer, which needs Clang" OFF)

add_library(tessera_fuzz OBJECT fuzz.cpp folder.cpp ../support/files.cpp)
target_link_libraries(tessera_fuzz PUBLIC tessera_test_settings)

if(TESSERA_LIBFUZZER)
  target_link_options(tessera_fuzz INTERFACE -fsanitize=fuzzer)
  # Only the code that reads input reports its coverage.
  set(parsers src/layout/* strategies/schema strategies/arguments strategies/topology_file src/io/*
              src/models/pretrained_config src/verify/values src/cli/invocation src/cli/verify/case_file)
  list(TRANSFORM parsers REPLACE "^.+$" "${PROJECT_SOURCE_DIR}/\\0.cpp")
  file(GLOB_RECURSE parsers ${parsers})
  set_property(SOURCE ${parsers} TARGET_DIRECTORY tessera tessera_commands
               APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
else()
  target_sources(tessera_fuzz PRIVATE read_seeds.cpp)
endif()

function(tessera_fuzzer name)
  add_executable(fuzz_${name} ${name}_fuzzer.cpp)
  target_link_libraries(fuzz_${name} PRIVATE tessera_fuzz ${ARGN})
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${name}/*)
  add_test(NAME fuzz.${name} COMMAND fuzz_${name} ${seeds})
  add_dependencies(fuzzers fuzz_${name})
endfunction()

add_custom_target(fuzzers)
foreach(name IN ITEMS notation schema json topology safetensors npy checkpoint tokens tokenizer config)
  tessera_fuzzer(${name} tessera)
endforeach()
tessera_fuzzer(cases tessera_commands)
