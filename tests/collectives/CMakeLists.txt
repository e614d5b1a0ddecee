tessera_test_program(tessera_job_main)
# Nine ranks are the fewest that merge in a tree and combine in two passes.
tessera_test_on_ranks(test_collectives 1 2 3 4 8 9)
