find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(PkgConfig REQUIRED)
pkg_check_modules(sleef REQUIRED IMPORTED_TARGET sleef)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)
find_path(LAPACKE_INCLUDE_DIR lapacke.h REQUIRED HINTS ${openblas_INCLUDE_DIRS})
find_library(LAPACKE_LIBRARY NAMES lapacke openblas REQUIRED HINTS ${openblas_LIBRARY_DIRS})
# oneDNN's own CMake package insists on OpenCL's headers, which its CPU side does not need.
find_path(DNNL_INCLUDE_DIR dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

tessera_part(tessera_cpu src/cpu)
target_link_libraries(tessera_cpu PRIVATE hwy::hwy OpenMP::OpenMP_CXX PkgConfig::sleef)
target_include_directories(tessera_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR} ${LAPACKE_INCLUDE_DIR})
target_link_libraries(tessera_cpu PRIVATE ${DNNL_LIBRARY} PkgConfig::openblas ${LAPACKE_LIBRARY})
# Left to itself, the compiler may fuse a multiply and an add in a loop but not in its tail, and an
# element's value would then depend on its position. Kernels ask for fused forms by name.
target_compile_options(tessera_cpu PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
# Pairs of sizes and strides that are stored one by one and loaded as a vector stall on every tile.
target_compile_options(tessera_cpu PRIVATE -fno-tree-slp-vectorize)
