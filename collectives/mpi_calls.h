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

}  // namespace tessera::comm
