#include "src/cuda/compiler.h"

#include <fmt/ranges.h>
#include <nvrtc.h>
#include <tessera/error.h>

#include <memory>
#include <vector>

#include "src/cuda/library.h"
#include "src/layout/hash.h"

#define NVRTC(function) TESSERA_IMPORT(nvrtc, function)

namespace tessera::cuda {
namespace {

// NVRTC has no standard library, and files that the host shares need this much of it.
constexpr SourceFile kIntegers = {"cstdint", R"(#pragma once
namespace std {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
}
)"};

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) fail("NVRTC failed: {}", NVRTC(nvrtcGetErrorString)(status));
}

std::string log_of(nvrtcProgram program) {
  std::size_t size = 0;
  check(NVRTC(nvrtcGetProgramLogSize)(program, &size));
  std::vector<char> log(size + 1);
  check(NVRTC(nvrtcGetProgramLog)(program, log.data()));
  return log.data();
}

// What decides a kernel's code, besides its source and the options.
std::string describe_toolchain() {
  int major = 0, minor = 0;
  check(NVRTC(nvrtcVersion)(&major, &minor));
  std::uint64_t headers = hash_bytes(kIntegers.text);
  for (const SourceFile& file : device_files())
    headers = mix(mix(headers, hash_bytes(file.path)), hash_bytes(file.text));
  return fmt::format("NVRTC {}.{}, headers {:x}", major, minor, headers);
}

std::vector<char> run_nvrtc(const std::string& source, std::span<const char* const> options) {
  std::vector<const char*> paths = {kIntegers.path}, texts = {kIntegers.text};
  for (const SourceFile& file : device_files()) {
    paths.push_back(file.path);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  check(NVRTC(nvrtcCreateProgram)(&program, source.c_str(), "kernel.cu",
                                  static_cast<int>(paths.size()), texts.data(), paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, NVRTC(nvrtcDestroyProgram));

  if (NVRTC(nvrtcCompileProgram)(program, static_cast<int>(options.size()), options.data()) !=
      NVRTC_SUCCESS) {
    fail("NVRTC cannot compile this kernel with {}:\n{}\n{}", options[0], source, log_of(program));
  }
  std::size_t size = 0;
  check(NVRTC(nvrtcGetCUBINSize)(program, &size));
  std::vector<char> code(size);
  check(NVRTC(nvrtcGetCUBIN)(program, code.data()));
  return code;
}

}  // namespace

std::vector<char> compile(const std::string& source, int architecture, const DiskCache& cache) {
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  // Multiplies and adds stay apart, as on the CPU, so that all the kernels made from one expression
  // give the same bits. They are bound by memory, and lose little.
  const std::vector<const char*> options = {target.c_str(), "--std=c++20", "--fmad=false",
                                            "--device-as-default-execution-space"};
  static const std::string toolchain = describe_toolchain();
  return cache.find_or_make(fmt::format("{}\n{}\n{}", toolchain, fmt::join(options, " "), source),
                            [&] { return run_nvrtc(source, options); });
}

}  // namespace tessera::cuda
