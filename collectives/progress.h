#pragma once

namespace tessera {

// MPI moves a started message only inside its own calls. This is a short one, for work that has
// started moves to make now and then.
void advance_started_moves();

}  // namespace tessera
