tessera_test_program(tessera_job_main)
tessera_test_on_ranks(test_linalg 1 2 3 4)
tessera_test_on_instruction_sets(test_linalg)
