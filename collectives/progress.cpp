#include "collectives/progress.h"

#include "collectives/job.h"

namespace tessera {

void advance_started_moves() {
  const comm::Job* job = comm::Job::current();
  if (job == nullptr) return;
  // MPI polls its network only if no message matches, and none comes from this rank itself.
  int has_arrived = 0;
  comm::check_mpi(MPI_Iprobe(rank(), 0, job->communicator, &has_arrived, MPI_STATUS_IGNORE));
}

}  // namespace tessera
