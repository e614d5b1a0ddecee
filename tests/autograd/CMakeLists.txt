tessera_test_program(tessera_job_main tessera_commands)
target_compile_definitions(test_autograd PRIVATE CASES_FOLDER="${PROJECT_SOURCE_DIR}/tests/cases")
tessera_test_on_ranks(test_autograd 1 3 4)

# The tests that look at no values.
add_test(NAME test_autograd.dry COMMAND test_autograd "[dry]")
set_tests_properties(test_autograd.dry PROPERTIES ENVIRONMENT TESSERA_DRY_RUN=8)
