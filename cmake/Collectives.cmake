find_package(MPI REQUIRED COMPONENTS C)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)

target_link_libraries(tessera_planning PRIVATE nlohmann_json::nlohmann_json)

# The NCCL transport is built with the CUDA back end.
tessera_part(tessera_collectives collectives)
get_target_property(sources tessera_collectives SOURCES)
list(FILTER sources EXCLUDE REGEX "/nccl[^/]*$")
set_target_properties(tessera_collectives PROPERTIES SOURCES "${sources}")
target_link_libraries(tessera_collectives PRIVATE MPI::MPI_C spdlog::spdlog ${CMAKE_DL_LIBS})
# MPI's C interface alone: the C++ one needs a library of its own.
target_compile_definitions(tessera_collectives PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
