add_test(NAME bench COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check $<TARGET_FILE:tessera_cli>)
