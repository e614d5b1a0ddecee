#pragma once

#include <tessera/call_site.h>

#include <functional>
#include <string>

namespace tessera {

// Whether moving data is what the call is for.
bool asks_to_move(const Caller& caller);

// Throws now if `what` could not be written to `path` when the program ends. The file keeps what it
// holds.
void check_can_write(std::string_view what, const std::string& path);

// Runs every program. A later layer replaces it while the library loads, to add modes.
using Runner = void (*)(const std::function<void()>& program);
extern constinit Runner around_programs;

// Runs `program`. If `TESSERA_REPORT` names a file, rank 0 then writes there, in JSON, what each op
// and line has cost it; with `{rank}` in the name every rank writes its own. A dry run always
// reports, by default to standard error.
void run_with_report(const std::function<void()>& program);

}  // namespace tessera
