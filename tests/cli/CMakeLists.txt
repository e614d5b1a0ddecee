tessera_test_program(tessera_local_main tessera)
target_sources(test_cli PRIVATE ../support/files.cpp)
target_compile_definitions(test_cli PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}"
                           PROGRAM_FOLDER="$<TARGET_FILE_DIR:tessera_cli>")
add_dependencies(test_cli tessera_cli train_gpt)
add_test(NAME test_cli COMMAND test_cli)
set_tests_properties(test_cli PROPERTIES PROCESSORS 4 TIMEOUT 600)
