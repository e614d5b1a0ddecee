# For projects that define ops of their own. It is installed with the package.

# tessera_add_kernels(TARGET SOURCE...)
#
# Links Tessera and adds the sources. Those that end in .cu go to nvcc if Tessera was built with
# CUDA, and otherwise compile as C++, so they should guard their CUDA with `#ifdef __CUDACC__`.
# It is a macro because a language cannot be enabled inside a function.
macro(tessera_add_kernels target)
  target_link_libraries(${target} PUBLIC tessera::tessera)
  target_sources(${target} PRIVATE ${ARGN})
  set(_tessera_cuda_sources ${ARGN})
  list(FILTER _tessera_cuda_sources INCLUDE REGEX "\\.cu$")
  get_target_property(_tessera_has_cuda tessera::tessera TESSERA_HAS_CUDA)
  if(_tessera_cuda_sources AND _tessera_has_cuda)
    # The toolkit is often not on the path.
    find_program(TESSERA_NVCC nvcc HINTS ${CUDAToolkit_BIN_DIR} PATHS /usr/local/cuda/bin)
    if(TESSERA_NVCC AND NOT DEFINED ENV{CUDACXX})
      set(ENV{CUDACXX} ${TESSERA_NVCC})
    endif()
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(_tessera_cuda_sources AND _tessera_has_cuda AND CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    # CMake knows nvcc's option only from 3.25.2 on.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 20)
    # The target may be older than the language, whose default it then lacks.
    get_target_property(_tessera_architectures ${target} CUDA_ARCHITECTURES)
    if(_tessera_architectures MATCHES NOTFOUND)
      set_property(TARGET ${target} PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
    endif()
  elseif(_tessera_cuda_sources)
    message(STATUS "Building ${target} without its CUDA kernels")
    set_source_files_properties(${_tessera_cuda_sources} PROPERTIES LANGUAGE CXX)
  endif()
endmacro()

# tessera_generate_ops(TARGET MANIFEST file KERNELS folder [PLUGIN])
#
# Gives the target a header `<namespace>_ops.h` with the typed calls of the manifest's ops, and
# their registrations. Each op that has no `<folder>/<namespace>/<op>.cpp` or `.cu` yet gets one to
# fill in. With PLUGIN, `tessera --load` takes the target.
macro(tessera_generate_ops target)
  _tessera_generate(_tessera_sources ${target} ${ARGN})
  tessera_add_kernels(${target} ${_tessera_sources})
endmacro()

function(_tessera_generate result target)
  cmake_parse_arguments(PARSE_ARGV 2 arg PLUGIN "MANIFEST;KERNELS" "")
  if(NOT arg_MANIFEST OR NOT arg_KERNELS OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: tessera_generate_ops(TARGET MANIFEST file KERNELS folder [PLUGIN])")
  endif()
  if(NOT TARGET tessera::cli)
    message(FATAL_ERROR "tessera_generate_ops runs the program `tessera` while CMake configures, so "
                        "it needs an installed Tessera that has it, from find_package(tessera).")
  endif()
  cmake_path(ABSOLUTE_PATH arg_MANIFEST)
  cmake_path(ABSOLUTE_PATH arg_KERNELS)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_generated)
  get_target_property(program tessera::cli LOCATION)
  set(command ${program} generate ${arg_MANIFEST} --output ${folder} --kernels ${arg_KERNELS})
  if(arg_PLUGIN)
    list(APPEND command --plugin)
  endif()
  execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_VARIABLE sources
                  ERROR_VARIABLE problem OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    # CMake leaves indented lines as they are, and one may point at the mistake.
    string(REPLACE "\n" "\n " problem " ${problem}")
    message(FATAL_ERROR "Generating the ops of ${target} failed (${status}):\n${problem}")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${arg_MANIFEST} ${program})
  # A kernel file that is renamed or deleted starts another round too.
  file(GLOB watched CONFIGURE_DEPENDS ${arg_KERNELS}/*/*.cpp ${arg_KERNELS}/*/*.cu)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${folder}>)
  string(REPLACE "\n" ";" sources "${sources}")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()
