#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "collectives/mpi_calls.h"

namespace tessera::comm {

// A message outside the order of collectives, sent only when something is slow or has gone wrong.
// It is a queue of numbers and texts.
struct Note {
  enum Kind : int {
    inquiry,  // The sender has waited a while for the receiver, and gives its recent calls.
    answer,   // The receiver's own, in return.
    chain,    // Ranks that each wait for the next.
    verdict,  // Why the job cannot go on.
    ending,   // The sender is about to end the job with an error.
  };

  Note& put(std::uint64_t number);
  Note& put(std::string_view text);
  std::uint64_t take_number();
  std::string take_text();
  bool is_empty() const { return taken == bytes.size(); }

  Kind kind = inquiry;
  int sender = 0;
  std::string bytes = {};
  std::size_t taken = 0;
};

// Carries notes on a communicator of their own. Nothing here blocks but `close`.
class NotePost {
 public:
  explicit NotePost(MPI_Comm job);

  void send(int peer, const Note& note);
  void send_to_all(const Note& note);
  std::optional<Note> poll();
  // Collective. Takes in every note that is still on its way, so that none outlives the job.
  void close();

 private:
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::list<Outgoing> outgoing_;
};

}  // namespace tessera::comm
