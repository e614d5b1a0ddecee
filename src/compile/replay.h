#pragma once

#include "src/compile/schedule.h"

namespace tessera::compiler {

// Runs a trace, whose held tensors become ordinary ones. It uses up the trace's calls and lets go
// of each tensor after its last use.
void replay(const Schedule& schedule, Trace& trace);

}  // namespace tessera::compiler
