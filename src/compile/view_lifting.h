#pragma once

#include "src/compile/graph.h"

namespace tessera::compiler {

// Moves views out of chains, which they would cut in two: `transpose(a + b) * c` becomes
// `(transpose(a) + transpose(b)) * c`. It does so only where nothing else needs the values before
// the view, and where the inputs can be viewed without a copy or a collective.
void lift_views(Graph& graph);

}  // namespace tessera::compiler
