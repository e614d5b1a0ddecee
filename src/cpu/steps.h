#pragma once

#include <cstddef>
#include <cstdint>

#include "src/expr/program.h"

// The primitives of pointwise programs, each as a loop over a tile.
namespace tessera::cpu {

// Steps have no code for tails, so an element's value cannot depend on where it stands. They may
// read and write up to the next multiple of this many elements.
inline constexpr std::int64_t kStepWidth = 16;

constexpr std::int64_t padded(std::int64_t count) {
  return (count + kStepWidth - 1) / kStepWidth * kStepWidth;
}

// A tile of one compute type.
struct Values {
  const std::byte* data;
  // 1, or 0 if all the values are equal. `data` then holds just `kStepWidth` of them.
  std::int64_t stride;
};

// It ignores the arguments that it has no use for.
using Step = void (*)(void* out, const Values& a, const Values& b, const Values& c,
                      std::int64_t count);

// `type` is that of the values compared or selected, or else the result's. Null where `prim` is
// not defined on it, and for those that only read or convert.
Step step_for(expr::Prim prim, DType type);

// With one rounding, where the processor can: a b + c, a b - c and c - a b. Floats only.
enum class Fused : std::uint8_t { product_plus, product_minus, minus_product };
Step step_for(Fused fused, DType type);

}  // namespace tessera::cpu
