#include "src/cuda/geometry.h"

namespace tessera::cuda {

// The round-up method of Granlund and Montgomery (1994). Sizes past 31 bits need only their value.
Divisor divisor(std::int64_t size) {
  const auto value = static_cast<std::uint64_t>(size);
  const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
  if (shift > 31) return {size, 0, 0};
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - value) << 32) / value + 1;
  return {size, static_cast<std::uint32_t>(multiplier), shift};
}

bool steps_by_packs(const Iteration& walk, int operand, int width) {
  for (int dim = 1; dim < walk.rank(); ++dim) {
    if (walk.stride(operand, dim) % width != 0) return false;
  }
  return walk.stride(operand, 0) == 1;
}

}  // namespace tessera::cuda
