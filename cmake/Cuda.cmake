set(TESSERA_CUDA AUTO CACHE STRING "Build for NVIDIA GPUs: ON, OFF, or AUTO for where CUDA and NCCL are found")
set_property(CACHE TESSERA_CUDA PROPERTY STRINGS AUTO ON OFF)

set(TESSERA_HAS_CUDA OFF)
if(TESSERA_CUDA)
  # CMake 3.25.1 marks nvToolsExt as deprecated for projects that require 3.25, and fails if the
  # toolkit has dropped that library, as CUDA 13 has.
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
  # 12.8 is the first runtime that loads compiled kernels without the driver's own library.
  find_package(CUDAToolkit 12.8 QUIET)
  if(CUDAToolkit_FOUND)
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
              PATH_SUFFIXES include)
    find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT
                 PATH_SUFFIXES lib)
  endif()
  if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY AND TARGET CUDA::nvrtc
     AND TARGET CUDA::cublasLt AND TARGET CUDA::cusolver)
    set(TESSERA_HAS_CUDA ON)
  elseif(NOT TESSERA_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TESSERA_CUDA=${TESSERA_CUDA} needs NCCL and the CUDA Toolkit, 12.8 or "
                        "later, with NVRTC, cuBLAS and cuSOLVER. Name their folders with "
                        "CUDAToolkit_ROOT and NCCL_ROOT, or build with TESSERA_CUDA=OFF.")
  endif()
endif()
message(STATUS "Tessera's CUDA back end: ${TESSERA_HAS_CUDA}")
if(NOT TESSERA_HAS_CUDA)
  return()
endif()

tessera_part(tessera_cuda src/cuda)
target_sources(tessera_cuda PRIVATE collectives/nccl.cpp)
target_include_directories(tessera_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
# Only the runtime is linked. The other libraries are opened on first use.
target_link_libraries(tessera_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
set_source_files_properties(src/cuda/library.cpp PROPERTIES COMPILE_DEFINITIONS
  "TESSERA_CUDA_FOLDER=\"${CUDAToolkit_LIBRARY_DIR}\";TESSERA_NCCL_FOLDER=\"${nccl_folder}\"")

# The kernels' source goes into the library as text, for NVRTC.
file(GLOB device_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/cuda/device/*)
list(APPEND device_files src/expr/philox.h)
set(embedded ${PROJECT_BINARY_DIR}/generated/device_files.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded} "-DFILES=${device_files}" -P cmake/Embed.cmake
  DEPENDS ${device_files} cmake/Embed.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
target_sources(tessera_cuda PRIVATE ${embedded})
