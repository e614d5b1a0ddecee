find_package(Catch2 REQUIRED)

# Tests are compiled without optimisation, which keeps the build short.
add_library(tessera_test_settings INTERFACE)
target_include_directories(tessera_test_settings INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(tessera_test_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
target_link_libraries(tessera_test_settings INTERFACE Catch2::Catch2 fmt::fmt)

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=[a-z,]*address")
  target_sources(tessera PRIVATE support/keep_libraries.cpp)
endif()

add_library(tessera_catch STATIC support/catch.cpp)
target_link_libraries(tessera_catch PUBLIC tessera_test_settings)

# A program `test_<folder>` from the sources in this folder.
function(tessera_test_program)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  tessera_sources(sources ${CMAKE_CURRENT_SOURCE_DIR})
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE ${ARGN})
endfunction()

# Runs `program` under mpirun, once for each number of ranks.
function(tessera_test_on_ranks program)
  foreach(ranks IN LISTS ARGN)
    add_test(NAME ${program}.${ranks}
             COMMAND ${PROJECT_SOURCE_DIR}/scripts/launch ${ranks} $<TARGET_FILE:${program}>)
    set_tests_properties(${program}.${ranks} PROPERTIES PROCESSORS ${ranks} TIMEOUT 600)
  endforeach()
endfunction()

# Runs `program` on one rank with the kernels for lesser processors.
function(tessera_test_on_instruction_sets program)
  foreach(isa avx2 portable)
    add_test(NAME ${program}.${isa} COMMAND ${PROJECT_SOURCE_DIR}/scripts/launch 1 $<TARGET_FILE:${program}>)
    set_tests_properties(${program}.${isa} PROPERTIES ENVIRONMENT TESSERA_CPU_ISA=${isa} TIMEOUT 600)
  endforeach()
endfunction()

# `main` for tests of one process, and for tests that run on every rank of a job.
add_library(tessera_local_main STATIC support/local_main.cpp)
target_link_libraries(tessera_local_main PUBLIC tessera_catch)
add_library(tessera_job_main STATIC support/job_main.cpp support/tensors.cpp support/files.cpp support/layouts.cpp)
target_link_libraries(tessera_job_main PUBLIC tessera_catch tessera)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file IN LISTS folders)
  cmake_path(GET file PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
