#pragma once

namespace tessera {

// Makes this process one rank of a job that exists only as shapes.
void start_dry_run(int ranks, int rank);

// `TESSERA_DRY_RUN` asks for one by giving the size of the job. `TESSERA_DRY_RUN_RANK` and
// `TESSERA_DRY_RUN_DEVICE` may give the rank and the default device.
bool is_dry_run_asked_for();
void start_dry_run_as_asked();

}  // namespace tessera
