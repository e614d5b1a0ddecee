# The simulator compiles kernels with GCC's address checks.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  return()
endif()

find_package(MPI REQUIRED COMPONENTS C)
pkg_check_modules(lapacke REQUIRED IMPORTED_TARGET lapacke)
set(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/simulated)

tessera_sources(sources ${CMAKE_CURRENT_SOURCE_DIR})
add_library(tessera_simulator SHARED ${sources})
target_include_directories(tessera_simulator PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(tessera_simulator SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(tessera_simulator PRIVATE MPI::MPI_C PkgConfig::lapacke ${CMAKE_DL_LIBS})
target_compile_options(tessera_simulator PRIVATE -fno-semantic-interposition)
target_compile_definitions(tessera_simulator PRIVATE OMPI_SKIP_MPICXX
  REAL_NVRTC="$<TARGET_FILE:CUDA::nvrtc>" HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  BUILTINS="${CMAKE_CURRENT_SOURCE_DIR}/builtins.inc" KERNEL_CACHE="${folder}/kernels")
tessera_warnings(tessera_simulator)

# The library's own objects once more, with the simulator ahead of the CUDA runtime. With this
# folder on LD_LIBRARY_PATH, any program of the build runs on simulated GPUs.
add_library(tessera_simulated SHARED)
get_property(parts GLOBAL PROPERTY TESSERA_PARTS)
target_link_libraries(tessera_simulated PRIVATE tessera_simulator ${parts})
target_link_options(tessera_simulated PRIVATE LINKER:-Bsymbolic-functions)
get_target_property(version tessera SOVERSION)
set_target_properties(tessera_simulated PROPERTIES OUTPUT_NAME tessera SOVERSION ${version})
set_target_properties(tessera_simulator tessera_simulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder})

# The simulator also answers to the names of the libraries that Tessera opens on first use.
file(MAKE_DIRECTORY ${folder})
foreach(library IN ITEMS ${CUDA_nvrtc_LIBRARY} ${CUDA_cublasLt_LIBRARY} ${CUDA_cusolver_LIBRARY} ${NCCL_LIBRARY})
  file(GLOB versions ${library}.*)
  foreach(file IN LISTS versions)
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK libtessera_simulator.so ${folder}/${name} SYMBOLIC)
  endforeach()
endforeach()
