# A project of its own: copy this folder, and build it against an installed Tessera.
cmake_minimum_required(VERSION 3.25)
project(distance CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tessera REQUIRED)
endif()

# A program may link it, and `tessera --load libdistance.so` takes it too.
add_library(distance SHARED)
tessera_add_kernels(distance distance.cu)

add_executable(custom_op main.cpp)
target_link_libraries(custom_op PRIVATE distance)
