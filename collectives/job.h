#pragma once

#include <thread>

#include "collectives/shared_channel.h"
#include "collectives/staged_channel.h"

namespace tessera::comm {

// A job of several ranks, as one of them has it. A process has at most one at a time.
class Job {
 public:
  // Collective over `parent`, which it duplicates. Fills in the ranks of `this_process`.
  static Job& start(MPI_Comm parent);
  // Null in a process that is on its own.
  static Job* current() { return current_; }

  // Collective. Agrees with the other ranks on hosts, the topology and the default device.
  void settle();
  // A last checked exchange, after which it frees what it holds. Collective.
  void finish();
  // Leaves the job without a word to the others, and frees only its view of shared memory.
  void abandon();
  // For a rank that is about to end the job: whether it should be the one to say why.
  bool claim_last_word();
  // The same as far as shared memory can tell, which a signal handler may ask.
  bool claim_last_word_on_host() { return !shared || shared->claim_last_word(); }

  Transport& transport(Device device);
  // Waits for the open checks and for what is under way on a GPU.
  void drain();
  // Only the thread that started the job may communicate.
  bool is_own_thread() const { return std::this_thread::get_id() == thread_; }

  MPI_Comm communicator;
  Ledger ledger;
  Watch watch;
  MpiTransport mpi;
  OpenChecks open_checks;
  std::unique_ptr<SharedChannel> shared;  // Null where ranks cannot share memory.

 private:
  // What a rank tells all others at the start.
  struct Facts {
    std::int64_t first_of_host;
    std::uint64_t gpu;
    std::uint64_t topology;
  };

  explicit Job(MPI_Comm own);
  void find_neighbours();

  static constinit Job* current_;
  const std::thread::id thread_ = std::this_thread::get_id();
  int first_of_host_ = 0;
  std::vector<Facts> facts_;
  bool has_used_gpu_ = false;
};

// Reads the topology file and finds the default device, as a process on its own would.
void settle_alone();

}  // namespace tessera::comm
