#pragma once

#include <mpi.h>
#include <tessera/error.h>

namespace tessera::comm {

// Tessera's communicators return their errors, and this throws them.
inline void check_mpi(int status) {
  if (status == MPI_SUCCESS) [[likely]] {
    return;
  }
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("an MPI call failed: {}", std::string(text, length));
}

inline bool has_ended(MPI_Request& request) {
  int ended = 0;
  check_mpi(MPI_Test(&request, &ended, MPI_STATUS_IGNORE));
  return ended != 0;
}

}  // namespace tessera::comm
