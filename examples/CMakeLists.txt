# sample.cpp is built by tests/package, against the installed package.
find_package(CLI11 REQUIRED)

tessera_sources(sources common)
add_library(examples_common OBJECT ${sources})
target_link_libraries(examples_common PUBLIC tessera::tessera PRIVATE CLI11::CLI11)
tessera_warnings(examples_common)
# Optimising CLI11 would take longer than all the rest of the programs.
set_source_files_properties(common/command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(name IN ITEMS train_gpt generate make_tokens)
  tessera_sources(sources ${name})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE examples_common)
  tessera_warnings(${name})
endforeach()

foreach(name IN ITEMS custom_mode int8_weight)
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
