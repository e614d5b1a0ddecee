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

find_package(MPI REQUIRED COMPONENTS C)
add_executable(snapshots_pca snapshots_pca.cpp)
target_link_libraries(snapshots_pca PRIVATE tessera::tessera MPI::MPI_C)
target_compile_definitions(snapshots_pca PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
tessera_warnings(snapshots_pca)

# Every program of this folder. custom_op is a project for users to copy.
get_directory_property(programs BUILDSYSTEM_TARGETS)
install(TARGETS ${programs})
install(DIRECTORY custom_op DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
