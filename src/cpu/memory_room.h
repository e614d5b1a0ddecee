#pragma once

#include <cstdint>
#include <string>

namespace tessera::cpu {

// The bytes that this process could still fill before the kernel would kill something: what the
// host has available, or what its control groups have left if that is less, and the free swap that
// they allow. It reads `/proc` and `/sys` under `root`, and what is missing there sets no limit.
std::int64_t memory_room(const std::string& root = "");

}  // namespace tessera::cpu
