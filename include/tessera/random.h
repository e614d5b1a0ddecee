#pragma once

#include <cstdint>

namespace tessera {

/// The state of a stream of random numbers: plain values, which may be copied and saved.
/// Each element depends on the seed, the number of draws before and its global position, and
/// never on the layout.
struct Generator {
  std::uint64_t seed = 0;
  std::uint64_t draws = 0;

  bool operator==(const Generator&) const = default;
};

/// The generator of tensors on a mesh. All ranks keep it in step.
Generator& mesh_generator();

/// The generator of plain tensors, so that a rank may draw alone.
Generator& plain_generator();

/// Restarts both from `seed`. They then give the same numbers, so that a plain program and a
/// sharded one agree; pass a `Generator` of your own for plain draws that must be independent.
void manual_seed(std::uint64_t seed);

}  // namespace tessera
