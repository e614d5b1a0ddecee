#pragma once

#include <tessera/device.h>

#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#define TESSERA_HAS_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TESSERA_HAS_ASAN
#endif
#endif

#ifdef TESSERA_HAS_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace tessera {

// Tells AddressSanitizer that only the first `usable` of a block's `bytes` may be touched. It would
// otherwise see neither the end of a tensor in a block that is rounded up, nor that one is freed.
inline void mark_usable([[maybe_unused]] Device device, [[maybe_unused]] void* block,
                        [[maybe_unused]] std::size_t usable, [[maybe_unused]] std::size_t bytes) {
#ifdef TESSERA_HAS_ASAN
  if (device != Device::cpu || block == nullptr) return;
  ASAN_POISON_MEMORY_REGION(block, bytes);
  ASAN_UNPOISON_MEMORY_REGION(block, usable);
#endif
}

}  // namespace tessera
