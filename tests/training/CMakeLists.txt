tessera_test_program(tessera_job_main)
tessera_test_on_ranks(test_training 1 2 3 4)

foreach(check meshes styles resuming pretrained output mistakes)
  add_test(NAME train_gpt.${check}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_example ${check} $<TARGET_FILE:train_gpt>)
  set_tests_properties(train_gpt.${check} PROPERTIES PROCESSORS 4 TIMEOUT 600)
endforeach()
