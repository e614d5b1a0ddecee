# A user's project with a manifest. Only one of its ops has been filled in.
cmake_minimum_required(VERSION 3.25)
project(generated CXX)
find_package(tessera REQUIRED)
add_compile_options(-Wall -Wextra -Werror)

add_library(ops SHARED)
tessera_generate_ops(ops MANIFEST ops.txt KERNELS kernels PLUGIN)

add_executable(main main.cpp)
target_link_libraries(main PRIVATE ops)
