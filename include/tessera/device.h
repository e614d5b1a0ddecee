#pragma once

#include <tessera/text.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera {

/// Where a tensor's elements live. A rank's GPU is its local rank modulo the visible ones.
enum class Device : std::uint8_t { cpu, cuda };

/// `cpu` or `cuda`.
std::string to_string(Device device);

/// The inverse of `to_string`. Throws on any other text.
Device parse_device(std::string_view text);

/// The device of a mesh that names none: CUDA where every rank has a GPU, else the CPU.
Device default_device();

/// This process's place in the job, from 0. Outside `run` it is 0.
int rank();

/// The number of processes in the job. Outside `run` it is 1.
int world_size();

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Device);
