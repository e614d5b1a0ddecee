#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/cuda/disk_cache.h"

namespace tessera::cuda {

struct SourceFile {
  const char* path;
  const char* text;
};

// What kernels may include: the files of `src/cuda/device`, which the build embeds.
std::span<const SourceFile> device_files();

// Machine code for GPUs of one architecture, such as 90. Needs NVRTC but no GPU.
std::vector<char> compile(const std::string& source, int architecture, const DiskCache& cache = {});

}  // namespace tessera::cuda
