#pragma once

#include <tessera/extend/array.h>

#include <functional>

#include "strategies/cost.h"

namespace tessera {

// Both calls are one collective among the ranks that differ from this one only along `axes`. Each
// gives a contiguous array of one shape and dtype, and the same `lineage`.

// All of their arrays, stacked along a new first dimension in mesh order (last axis fastest).
Array gather_summaries(const Mesh& mesh, AxisSet axes, const Array& summary, std::uint64_t lineage);

// The merge of all their summaries, with the same bits on every rank. Large groups merge in a
// tree, so `combine` must be associative; it always sees neighbours, in mesh order.
Array merge_summaries(const Mesh& mesh, AxisSet axes, const Array& summary, std::uint64_t lineage,
                      const Combine& combine);

}  // namespace tessera
