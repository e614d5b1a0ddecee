add_executable(checkpoint_loop checkpoint_loop.cpp)
target_link_libraries(checkpoint_loop PRIVATE tessera_test_settings tessera)
add_dependencies(checkpoint_loop tessera_cli)

foreach(check kills full_disk)
  add_test(NAME checkpoints.${check}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${check} $<TARGET_FILE_DIR:checkpoint_loop>)
  set_tests_properties(checkpoints.${check} PROPERTIES PROCESSORS 3 TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
