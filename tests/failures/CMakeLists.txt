find_package(MPI REQUIRED COMPONENTS C)

# The program launches itself as jobs that go wrong, and reads what they print.
tessera_test_program(tessera_catch tessera MPI::MPI_C)
target_compile_definitions(test_failures PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX
  TESSERA_LAUNCH="${PROJECT_SOURCE_DIR}/scripts/launch" TESSERA_SELF="$<TARGET_FILE:test_failures>")
add_test(NAME test_failures COMMAND test_failures)
# Its crashes are meant, and Tessera reports only those that nobody else handles.
set_tests_properties(test_failures PROPERTIES TIMEOUT 600
                     ENVIRONMENT_MODIFICATION ASAN_OPTIONS=string_append::handle_segv=0)

if(TARGET tessera_simulated)
  add_test(NAME simulated.failures COMMAND test_failures [gpu])
  set_tests_properties(simulated.failures PROPERTIES LABELS simulated TIMEOUT 600 ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:tessera_simulated>;CUDA_VISIBLE_DEVICES=unset:;SIMULATED_GPUS=set:2")
endif()
