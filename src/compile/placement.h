#pragma once

#include "src/compile/graph.h"

namespace tessera::compiler {

// Chooses layouts with the whole graph in view. It starts from the eager choices, and changes one
// only where the op communicates anyway, and the graph then takes less time and no more bytes, with
// its backward pass and without. Held values keep their eager layouts.
//
// A move becomes an operation of its own if several ops need it, if its op would not have chosen
// it, or if it is small and may find company. The others are left to their ops.
void place(Graph& graph);

// Whether a move costs mostly latency, so that it should wait for others to share a collective.
bool is_small(const Traffic& traffic);

}  // namespace tessera::compiler
