# Linking the planning code alone shows that it needs neither MPI nor CUDA.
tessera_test_program(tessera_local_main tessera_planning)
add_test(NAME test_layout COMMAND test_layout)
