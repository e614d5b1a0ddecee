#pragma once

#include <tessera/device.h>

#include <cstdint>

namespace tessera {

/// One rank's tensor memory on one device, in bytes.
struct MemoryStats {
  std::int64_t in_use = 0;
  /// The most in use at once, since the start or `reset_peak_memory`.
  std::int64_t peak = 0;
  /// In use, or kept for reuse.
  std::int64_t reserved = 0;
  /// How many times the system was asked for memory.
  std::int64_t system_allocations = 0;
};

/// This rank's figures.
MemoryStats memory_stats(Device device = Device::cpu);

/// Lowers `peak` to what is in use now.
void reset_peak_memory(Device device = Device::cpu);

/// Gives the memory that is kept for reuse back to the system.
void empty_cache(Device device = Device::cpu);

}  // namespace tessera
