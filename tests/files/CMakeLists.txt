tessera_test_program(tessera_job_main)
target_include_directories(test_files SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(test_files PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
tessera_test_on_ranks(test_files 1 3 4)
