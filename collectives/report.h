#pragma once

#include <functional>

namespace tessera {

// Runs `program`. If `TESSERA_REPORT` names a file, rank 0 then writes there, in JSON, what each op
// and line has cost it; with `{rank}` in the name every rank writes its own. A dry run always
// reports, by default to standard error.
void run_with_report(const std::function<void()>& program);

}  // namespace tessera
