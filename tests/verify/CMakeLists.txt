tessera_test_program(tessera_job_main tessera_commands)
target_compile_definitions(test_verify PRIVATE CASES_FOLDER="${PROJECT_SOURCE_DIR}/tests/cases")
tessera_test_on_ranks(test_verify 1 2 3 4)

# The project's own cases, with the cheapest candidates and then with all of them.
file(GLOB cases CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/cases/*.jsonl)
foreach(mesh 1 2 3 4 2x2)
  string(REPLACE x * product ${mesh})
  math(EXPR ranks ${product})
  set(verify ${PROJECT_SOURCE_DIR}/scripts/launch ${ranks} $<TARGET_FILE:tessera_cli> verify ${cases}
             --mesh ${mesh})
  add_test(NAME cases.${mesh} COMMAND ${verify})
  add_test(NAME cases.every_candidate.${mesh} COMMAND ${verify} --every-candidate --samples 2)
  set_tests_properties(cases.${mesh} cases.every_candidate.${mesh}
                       PROPERTIES PROCESSORS ${ranks} TIMEOUT 600)
endforeach()

# Summaries merge in a tree only among more than 8 ranks.
add_test(NAME cases.trees
         COMMAND ${PROJECT_SOURCE_DIR}/scripts/launch 10 $<TARGET_FILE:tessera_cli> verify ${cases}
                 --mesh 2x5 --only "^(cumsum/random|qr/tall|svd/tall)$" --every-candidate)
set_tests_properties(cases.trees PROPERTIES PROCESSORS 10 TIMEOUT 600)
