#pragma once

namespace tessera {

// Called before values leave for the user's hands. Waits for the device and for the cross-rank
// checks that are still open, and throws if one failed or a kernel met bad data.
void check_before_read();

}  // namespace tessera
