#pragma once

#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "collectives/ledger.h"
#include "collectives/notes.h"

namespace tessera::comm {

// The meetings that a wait still needs.
using Awaited = std::function<std::vector<Meeting>()>;

// Does all of a rank's waiting. After a second it compares recent calls with the ranks that it
// waits for, and throws if they disagree, wait for each other in a ring, or stay away too long.
class Watch {
 public:
  Watch(MPI_Comm job, const Ledger& ledger) : post_(job), ledger_(ledger) {}

  // `what` names a wait that is not for a rank.
  template <class Ready, class Pending>
  void wait(const Ready& is_ready, const Pending& awaited, std::string_view what = {}) {
    for (int spin = 0; spin <= spins; ++spin) {
      if (is_ready()) return;
    }
    wait_slowly(is_ready, awaited, what);
  }

  // Throws if the job has failed before.
  void check_health() const {
    if (!verdict_.empty()) [[unlikely]] {
      throw Error(verdict_);
    }
  }
  // The same, having read the notes that have come.
  void check_notes();
  bool has_failed() const { return !verdict_.empty(); }
  // Makes this and every later wait of every rank throw `verdict`.
  void condemn(const std::string& verdict);
  // Fails the job, since a rank has left `meeting` half-way with an exception.
  [[noreturn]] void give_up_on(const Meeting& meeting);

  // For a rank that is about to end the job: whether it should be the one to say why.
  bool claim_last_word();
  void close() { post_.close(); }

  // Polls before a wait starts to yield its core.
  int spins = 0;
  double timeout_seconds = 600;

 private:
  static constexpr int kNobody = std::numeric_limits<int>::max();

  // The wait in progress.
  struct Wait {
    const Awaited& awaited;
    std::string_view what;
    std::uint64_t id = 0;
    double seconds = 0;
    // What each rank that was asked last time has said.
    std::map<int, std::string> answers = {};
  };

  void wait_slowly(const std::function<bool()>& is_ready, const Awaited& awaited,
                   std::string_view what);
  void read(Note& note, Wait& wait);
  void inquire(Wait& wait);
  Note report(Note::Kind kind, int peer, const Wait& wait) const;
  void compare(Note& report, Wait& wait);
  void follow_chain(Note& chain, const Wait& wait);
  void extend_chain(Note chain, const Wait& wait);
  [[noreturn]] void time_out(const Wait& wait);
  [[noreturn]] void give_up(const std::string& verdict);
  std::string describe(std::uint64_t entry) const;
  std::string recent_calls() const;

  NotePost post_;
  const Ledger& ledger_;
  std::uint64_t waits_ = 0;
  std::string verdict_;
  int lowest_ending_ = kNobody;  // Of the ranks that have said that they will end the job.
};

}  // namespace tessera::comm
