# sample.cpp is built by tests/package, against the installed package.
find_package(CLI11 REQUIRED)

tessera_sources(sources train_gpt)
add_executable(train_gpt ${sources})
target_link_libraries(train_gpt PRIVATE tessera::tessera CLI11::CLI11)
tessera_warnings(train_gpt)
# Optimising CLI11 would take longer than all the rest of the program.
set_source_files_properties(train_gpt/options.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(name IN ITEMS custom_mode int8_weight make_tokens)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE tessera::tessera)
  tessera_warnings(${name})
endforeach()
add_subdirectory(custom_op)

# Every program of this folder. custom_op is a project for users to copy.
get_directory_property(programs BUILDSYSTEM_TARGETS)
install(TARGETS ${programs})
install(DIRECTORY custom_op DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
