#pragma once

#include "src/cpu/runs.h"
#include "src/layout/process.h"

namespace tessera::cpu {

// `deserves_streaming`, for a kernel whose bits do not depend on the answer. A rank that is alone
// on its host has twice the room.
inline bool outgrows_own_cache(std::int64_t output_bytes) {
  return deserves_streaming(this_process.local_size == 1 ? output_bytes / 2 : output_bytes);
}

}  // namespace tessera::cpu
