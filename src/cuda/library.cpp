#include "src/cuda/library.h"

#include <cuda_runtime_api.h>
#include <cusolver_common.h>
#include <dlfcn.h>
#include <nccl.h>
#include <tessera/error.h>

namespace tessera::cuda {
namespace {

constexpr int kMajor = CUDART_VERSION / 1000;
constexpr int kMinor = CUDART_VERSION % 1000 / 10;

std::string file_of(Library library) {
  switch (library) {
    case Library::nvrtc:
      return fmt::format("libnvrtc.so.{}", kMajor);
    case Library::cublas_lt:
      return fmt::format("libcublasLt.so.{}", kMajor);
    case Library::cusolver:
      return fmt::format("libcusolver.so.{}", CUSOLVER_VER_MAJOR);
    default:
      return fmt::format("libnccl.so.{}", NCCL_MAJOR);
  }
}

// The loader's own search comes first, then the folder where the build found the library.
void* open(const std::string& file, std::string_view folder) {
  if (void* handle = dlopen(file.c_str(), RTLD_LAZY)) return handle;
  return dlopen(fmt::format("{}/{}", folder, file).c_str(), RTLD_LAZY);
}

}  // namespace

void* find_symbol(Library library, const char* name) {
  const std::string_view folder =
      library == Library::nccl ? TESSERA_NCCL_FOLDER : TESSERA_CUDA_FOLDER;
  // NVRTC opens this companion by its bare name, which fails outside the loader's search path.
  if (library == Library::nvrtc) {
    open(fmt::format("libnvrtc-builtins.so.{}.{}", kMajor, kMinor), folder);
  }
  const std::string file = file_of(library);
  void* handle = open(file, folder);
  if (!handle) fail("cannot load {} ({}). Add its folder to LD_LIBRARY_PATH.", file, dlerror());
  void* address = dlsym(handle, name);
  require(address != nullptr, "{} has no function {}: it is older than the one of this build", file,
          name);
  return address;
}

}  // namespace tessera::cuda
