#pragma once

#include <tessera/extend/array.h>
#include <tessera/placement.h>

#include "src/array/kernel.h"
#include "src/expr/program.h"

namespace tessera::kernels {

// Where a local array lies in its global tensor.
struct Window {
  const Shape& whole;
  const Dims& start;
};

// What a program reads. Arrays have the dtypes that its loads name, and broadcast as in NumPy.
struct Feed {
  ArrayList arrays = {};
  std::span<const Scalar> scalars = {};
  // For `Prim::index`. Without one, the elements that are walked are the whole tensor.
  const Window* window = nullptr;
};

// Evaluates `program` at every element of the outputs, which have one shape. An output may be the
// very same elements as an input; there is no other overlap.
struct Map {
  const expr::Program& program;
  ArrayList outputs;
  Feed feed;

  Device device() const { return outputs[0]->device(); }
};
inline constinit Kernel<const Map&> map{"map"};

// Evaluates a program with one result at every element of `shape`, and combines the values along
// the dimensions where `out`, which has the same rank, has size 1 and `shape` does not. It
// accumulates in the result's compute type or wider, pairwise, in an order that depends on shapes
// and strides alone. Over nothing it gives `identity_of(reduce, out.dtype())`.
struct Fold {
  const expr::Program& program;
  const Array& out;
  const Shape& shape;
  Feed feed;
  Reduce reduce = Reduce::sum;  // Any but avg.
  double divisor = 1;           // Divides a floating result before it is rounded to `out`.

  Device device() const { return out.device(); }
};
inline constinit Kernel<const Fold&> fold{"fold"};

// Copies elements between arrays of one shape, dtype and device that do not overlap.
inline constinit Kernel<const Array& /*to*/, const Array& /*from*/> copy{"copy"};

}  // namespace tessera::kernels
