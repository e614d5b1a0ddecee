#pragma once

// Linking NVIDIA's libraries would cost every process 100 ms and 290 MB, with a GPU or without.
// So each is opened when one of its functions is first called:
//
//   TESSERA_IMPORT(nvrtc, nvrtcCompileProgram)(program, count, options)
#define TESSERA_IMPORT(library, function)                                            \
  ([] {                                                                              \
    static const auto address = reinterpret_cast<decltype(&function)>(               \
        ::tessera::cuda::find_symbol(::tessera::cuda::Library::library, #function)); \
    return address;                                                                  \
  }())

namespace tessera::cuda {

enum class Library { nvrtc, cublas_lt, cusolver, nccl };

// Throws, naming the file and where it was sought, if the library or the symbol is missing.
void* find_symbol(Library library, const char* name);

}  // namespace tessera::cuda
