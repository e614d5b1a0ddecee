#pragma once

namespace tessera {

/// Whether the program runs on shapes alone, as under `tessera dry-run`. Every value that it reads
/// from a tensor is then 0. Calls that save write nothing, and a program should spare its files
/// too.
bool is_dry_run();

}  // namespace tessera
