#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

namespace tessera::kernels {

// Pairs each element of `picked` with the element of `table` that has the same coordinates but
// along `dim`, where its coordinate is `index - start`.
//
// All three have one rank, of at least 1, and any strides. `picked` and `table` have one dtype, any
// of the ten, and one shape but for `dim`. `index` is i64 and has the shape of `picked`. Where it
// has stride 0 along the other dimensions, whole slices are looked up: that is an embedding, and
// the case to make fast.
//
// `table` is positions [start, start + table.size(dim)) of a dimension of `bound`, and may be
// empty. An element whose index lies elsewhere has no partner. If the index is outside [0, bound)
// too, the kernel leaves `Fault::index_out_of_range`.
struct Lookup {
  const Array& picked;
  const Array& table;
  const Array& index;
  int dim;
  std::int64_t start;
  std::int64_t bound;

  Device device() const { return picked.device(); }
};

// Copies to each element of `picked` the bits of its partner, or zero if it has none.
inline constinit Kernel<const Lookup&> gather{"gather"};

// Adds each element of `picked` to its partner, if it has one. Each sum is kept in
// `expr::compute_type` (bools: or), in an order that depends on shapes and indices alone, and is
// rounded once. Elements whose index is `skipped`, if that is not negative, add nothing.
inline constinit Kernel<const Lookup&, std::int64_t /*skipped*/> scatter_add{"scatter_add"};

}  // namespace tessera::kernels
