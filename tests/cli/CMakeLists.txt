tessera_test_program(tessera_local_main tessera)
target_sources(test_cli PRIVATE ../support/files.cpp)
target_compile_definitions(test_cli PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}"
                           PROGRAM_FOLDER="$<TARGET_FILE_DIR:tessera_cli>")

add_library(faulty_plugin MODULE ../support/faulty_plugin.cpp)
target_link_libraries(faulty_plugin PRIVATE tessera_test_settings tessera)
target_compile_definitions(test_cli PRIVATE FAULTY_PLUGIN="$<TARGET_FILE:faulty_plugin>"
                           LIBRARY="$<TARGET_FILE:tessera>")

add_dependencies(test_cli tessera_cli snapshots_pca train_gpt faulty_plugin)
add_test(NAME test_cli COMMAND test_cli)
set_tests_properties(test_cli PROPERTIES PROCESSORS 4 TIMEOUT 600)
