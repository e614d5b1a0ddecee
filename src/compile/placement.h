#pragma once

#include "src/compile/graph.h"

namespace tessera::compiler {

// Chooses layouts with the whole graph in view. It starts from the eager choices, and changes one
// only where the op communicates anyway, and the graph then takes less time and no more bytes, with
// its backward pass and without. Held values keep their eager layouts.
void place(Graph& graph);

}  // namespace tessera::compiler
