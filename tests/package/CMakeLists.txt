# Tessera as other projects get it. Each check works in a scratch folder outside the tree.
foreach(check installed fetched docs plugin generated selected)
  add_test(NAME package.${check}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${check} ${PROJECT_BINARY_DIR})
  set_tests_properties(package.${check} PROPERTIES PROCESSORS 4 TIMEOUT 600
                       ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
