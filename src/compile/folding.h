#pragma once

#include "src/compile/schedule.h"

// Passes over the steps of a schedule that spare a pass over memory where groups meet other ops.
namespace tessera::compiler {

// A product or a convolution whose result only one group reads becomes that group's lead.
void choose_leads(Schedule& schedule);

// Groups store the pieces of a `cat` that is in no group straight into its result.
void choose_homes(Schedule& schedule);

// Products that read one value share a junction, and so does a single one that can lead the
// gradient of the group that made its rows.
void choose_junctions(Schedule& schedule);

}  // namespace tessera::compiler
