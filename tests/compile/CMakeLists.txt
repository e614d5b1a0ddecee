tessera_test_program(tessera_job_main)
tessera_test_on_ranks(test_compile 1 2 3 4)
