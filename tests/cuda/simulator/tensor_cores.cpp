// The instructions in which a warp handles small matrices together, as the PTX manual lays them
// out over its lanes. They go by matrix coordinates, where the kernels go by lanes.
#include <bit>
#include <cstring>

#include "tests/cuda/simulator/device.h"

namespace simulator {
namespace {

std::uint16_t half_of(std::uint32_t pair, unsigned which) { return pair >> which % 2 * 16; }

}  // namespace

extern "C" {

// `mma.m16n8k16`: adds a matrix of 16 by 16 times one of 16 by 8 to `sums`.
void simulator_multiply_add(float* sums, const std::uint32_t* left, const std::uint32_t* right,
                            bool is_bf16) {
  const unsigned lane = offer_to_warp({left[0], left[1], left[2], left[3], right[0], right[1]});
  const auto value = [&](std::uint16_t bits) {
    return is_bf16 ? std::bit_cast<float>(std::uint32_t{bits} << 16) : simulator_f16_to_f32(bits);
  };
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned row = lane / 4 + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + i % 2;
    for (unsigned k = 0; k < 16; ++k) {
      const std::uint32_t a = offer_of(row % 8 * 4 + k % 8 / 2)[row / 8 + k / 8 * 2];
      const std::uint32_t b = offer_of(column * 4 + k % 8 / 2)[4 + k / 8];
      sums[i] += value(half_of(a, k)) * value(half_of(b, k));
    }
  }
}

// `ldmatrix.x4`: lanes 8i to 8i + 7 bring the rows of matrix i, of 8 by 8.
void simulator_load_matrices(std::uint32_t* pairs, const std::uint32_t* own_row, bool transposes) {
  const unsigned lane = offer_to_warp({own_row[0], own_row[1], own_row[2], own_row[3]});
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    pairs[matrix] = 0;
    for (unsigned i = 0; i < 2; ++i) {
      unsigned row = lane / 4, column = lane % 4 * 2 + i;
      if (transposes) std::swap(row, column);
      pairs[matrix] |= std::uint32_t{half_of(offer_of(matrix * 8 + row)[column / 2], column)}
                       << 16 * i;
    }
  }
}
}

}  // namespace simulator
