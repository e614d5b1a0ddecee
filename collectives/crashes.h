#pragma once

#include <vector>

namespace tessera::comm {

// The signals of a crash that nobody handles yet. Ask before MPI starts: it takes them all, and
// would print a report for every rank.
std::vector<int> unhandled_crash_signals();

// From now on, the first rank of a host that gets one of `signals` prints it with the call that it
// is in and its stack. It then dies of the signal, as it would have.
void report_crashes(const std::vector<int>& signals);

}  // namespace tessera::comm
