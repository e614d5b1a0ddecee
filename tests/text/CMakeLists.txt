tessera_test_program(tessera_local_main tessera)
target_sources(test_text PRIVATE ../support/files.cpp)
add_test(NAME test_text COMMAND test_text)
