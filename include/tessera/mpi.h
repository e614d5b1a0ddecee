#pragma once

#include <mpi.h>

namespace tessera {

/// Lets Tessera work inside a program that uses MPI itself, in place of `run`. While it lives, the
/// ranks of `communicator` are the job. Tessera duplicates the communicator, throws rather than
/// aborts, and neither finalizes MPI nor handles signals. Collectives must come from the thread
/// that made it, so `MPI_THREAD_FUNNELED` is enough.
class MpiGuest {
 public:
  /// Collective over `communicator`. A process may have one at a time.
  explicit MpiGuest(MPI_Comm communicator);
  /// A last checked exchange, which throws if the ranks disagree. If an exception is passing, it
  /// only tells the other ranks, which then throw where they wait.
  ~MpiGuest() noexcept(false);
  MpiGuest(const MpiGuest&) = delete;
  MpiGuest& operator=(const MpiGuest&) = delete;

 private:
  int exceptions_;
};

}  // namespace tessera
