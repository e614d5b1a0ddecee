#include "collectives/watch.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "collectives/log.h"

namespace tessera::comm {
namespace {

// In seconds of waiting: when a rank starts to read notes, to sleep between polls, and to ask.
constexpr double kListenAfter = 1e-4;
constexpr double kSleepAfter = 0.02;
constexpr double kAskAfter = 1;
// How long a failing rank listens for others that fail at the same time.
constexpr double kLastWordSeconds = 0.3;
constexpr unsigned kNapMicroseconds = 50;
constexpr std::size_t kMostAsked = 8;
constexpr std::uint64_t kCallsShown = 3;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// One rank's side of a meeting.
struct Side {
  int rank = 0;
  std::uint64_t number = 0;
  std::uint64_t hash = 0;
  std::uint64_t pattern = 0;
  std::string call;
};

std::string disagreement(const Side& one, const Side& other) {
  const Side& a = one.rank < other.rank ? one : other;
  const Side& b = one.rank < other.rank ? other : one;
  const char* advice =
      a.pattern == b.pattern
          ? "The calls are alike, but their tensors were not made alike: look for tensors that are "
            "used in another order, seeds that differ, parameters that only some ranks make or "
            "use, and plain tensors or numbers that differ between ranks."
          : "Every rank of a mesh must make the same calls, in the same order and with the same "
            "shapes. Reading or printing a tensor that is not replicated is such a call: read it "
            "on every rank, and then print it on one.";
  return fmt::format("ranks {} and {} disagree on a collective:\n  rank {}: {}\n  rank {}: {}\n{}",
                     a.rank, b.rank, a.rank, a.call, b.rank, b.call, advice);
}

}  // namespace

void Watch::wait_slowly(const std::function<bool()>& is_ready, const Awaited& awaited,
                        std::string_view what) {
  check_health();
  Wait wait = {awaited, what, ++waits_};
  const double start = now();
  double next_inquiry = std::min(kAskAfter, timeout_seconds / 2);
  while (!is_ready()) {
    wait.seconds = now() - start;
    if (wait.seconds < kSleepAfter) {
      sched_yield();
    } else {
      usleep(kNapMicroseconds);
    }
    if (wait.seconds < kListenAfter) continue;
    while (std::optional<Note> note = post_.poll()) read(*note, wait);
    if (wait.seconds >= timeout_seconds && !is_ready()) time_out(wait);
    if (wait.seconds >= next_inquiry) {
      inquire(wait);
      next_inquiry += std::min(next_inquiry, timeout_seconds / 5);
    }
  }
}

void Watch::check_notes() {
  const Awaited nobody = [] { return std::vector<Meeting>(); };
  Wait wait = {nobody, "no rank", ++waits_};
  // A poll that finds nothing takes in what the next one finds.
  for (int pass = 0; pass < 2; ++pass) {
    while (std::optional<Note> note = post_.poll()) read(*note, wait);
  }
  check_health();
}

void Watch::read(Note& note, Wait& wait) {
  switch (note.kind) {
    case Note::inquiry:
      post_.send(note.sender, report(Note::answer, note.sender, wait));
      return compare(note, wait);
    case Note::answer:
      return compare(note, wait);
    case Note::chain:
      return follow_chain(note, wait);
    case Note::verdict:
      verdict_ = note.take_text();
      return check_health();
    case Note::ending:
      lowest_ending_ = std::min(lowest_ending_, note.sender);
  }
}

void Watch::inquire(Wait& wait) {
  const std::vector<Meeting> awaited = wait.awaited();
  for (std::size_t i = 0; i < std::min(awaited.size(), kMostAsked); ++i) {
    const int peer = awaited[i].peer;
    log_at(LogLevel::info, "has waited {:.0f} s for rank {} in {}", wait.seconds, peer,
           describe(awaited[i].entry));
    post_.send(peer, report(Note::inquiry, peer, wait));
  }
  extend_chain({Note::chain}, wait);
}

Note Watch::report(Note::Kind kind, int peer, const Wait& wait) const {
  const std::vector<Meeting> awaited = wait.awaited();
  Note note = {kind};
  note.put(fmt::format(
      "rank {} waits for {}. Its last collectives:{}", this_process.rank,
      awaited.empty() ? std::string(wait.what) : fmt::format("rank {}", awaited[0].peer),
      recent_calls()));
  for (const Meeting& meeting : ledger_.meetings(peer)) {
    const Entry* entry = ledger_.entry(meeting.entry);
    note.put(meeting.number).put(meeting.hash).put(entry != nullptr ? entry->pattern : 0);
    note.put(describe(meeting.entry));
  }
  return note;
}

void Watch::compare(Note& report, Wait& wait) {
  const int peer = report.sender;
  const bool has_answered_before = wait.answers.contains(peer);
  wait.answers[peer] = report.take_text();
  const std::vector<Meeting> own = ledger_.meetings(peer);
  if (own.empty()) return;
  const auto own_side = [&](const Meeting& meeting) {
    const Entry* entry = ledger_.entry(meeting.entry);
    return Side{this_process.rank, meeting.number, meeting.hash,
                entry != nullptr ? entry->pattern : 1, describe(meeting.entry)};
  };
  for (bool is_oldest = true; !report.is_empty(); is_oldest = false) {
    const Side theirs = {peer, report.take_number(), report.take_number(), report.take_number(),
                         report.take_text()};
    // A rank that only sends may be far ahead. If its messages still pair with nothing after it has
    // said so twice, they are of other calls.
    if (is_oldest && theirs.number > own.back().number && has_answered_before) {
      for (const Meeting& meeting : wait.awaited()) {
        if (meeting.peer == peer) give_up(disagreement(own_side(meeting), theirs));
      }
    }
    if (theirs.number < own.front().number || theirs.number > own.back().number) continue;
    const Meeting& meeting = own[theirs.number - own.front().number];
    if (meeting.hash != theirs.hash) give_up(disagreement(own_side(meeting), theirs));
  }
}

// A link of a chain is a rank, its wait, the meeting that it waits for, and a line of text.
void Watch::extend_chain(Note chain, const Wait& wait) {
  const std::vector<Meeting> awaited = wait.awaited();
  if (awaited.empty()) return;
  const Meeting& next = awaited[0];
  chain.put(this_process.rank).put(wait.id).put(next.number);
  chain.put(fmt::format("\n  rank {} waits for rank {} in {}", this_process.rank, next.peer,
                        describe(next.entry)));
  post_.send(next.peer, chain);
}

void Watch::follow_chain(Note& chain, const Wait& wait) {
  std::string ring;
  bool is_in_chain = false;
  bool is_same_wait = false;
  std::uint64_t awaited_meeting = 0;
  while (!chain.is_empty()) {
    const bool is_own = chain.take_number() == static_cast<std::uint64_t>(this_process.rank);
    const std::uint64_t wait_id = chain.take_number();
    awaited_meeting = chain.take_number();
    const std::string line = chain.take_text();
    is_in_chain |= is_own;
    is_same_wait |= is_own && wait_id == wait.id;
    if (is_in_chain) ring += line;
  }
  // A rank that has come to the meeting, or has only just stopped, holds nobody up for good.
  if (ledger_.last_meeting(chain.sender).number >= awaited_meeting) return;
  if (is_same_wait) {
    give_up(
        fmt::format("ranks wait for each other in a ring:{}\nRanks that share several meshes "
                    "must use them in one order.",
                    ring));
  }
  if (!is_in_chain && wait.seconds >= kAskAfter / 2) extend_chain(chain, wait);
}

void Watch::time_out(const Wait& wait) {
  const std::vector<Meeting> awaited = wait.awaited();
  std::string text =
      fmt::format("rank {} has waited {:g} s for ", this_process.rank, timeout_seconds);
  if (awaited.empty()) {
    text += wait.what;
  } else {
    text += fmt::format("rank {}{} in {}", awaited[0].peer,
                        awaited.size() > 1 ? fmt::format(" and {} more", awaited.size() - 1) : "",
                        describe(awaited[0].entry));
  }
  text += fmt::format("\nIts last collectives:{}", recent_calls());
  for (std::size_t i = 0; i < std::min(awaited.size(), kMostAsked); ++i) {
    const int peer = awaited[i].peer;
    if (const auto answer = wait.answers.find(peer); answer != wait.answers.end()) {
      text += '\n' + answer->second;
      continue;
    }
    text +=
        fmt::format("\nrank {} does not answer: it is busy or stuck, or its link is down.", peer);
    for (const Meeting& meeting : ledger_.meetings(peer)) {
      if (meeting.number + 1 != awaited[i].number) continue;
      text += fmt::format(" The two last met in {}", describe(meeting.entry));
    }
  }
  give_up(text + "\nIf a rank is only slow, raise TESSERA_TIMEOUT or call set_timeout.");
}

void Watch::condemn(const std::string& verdict) {
  if (has_failed()) return;
  verdict_ = verdict;
  post_.send_to_all(Note{Note::verdict}.put(verdict));
}

void Watch::give_up(const std::string& verdict) {
  condemn(verdict);
  throw Error(verdict);
}

void Watch::give_up_on(const Meeting& meeting) {
  // That rank knows the cause, so it is given time to tell it or to end the job.
  const double end = now() + kAskAfter;
  wait_slowly([&] { return now() >= end; }, [&] { return std::vector{meeting}; }, {});
  give_up(fmt::format("rank {} has left {} half-way, with an exception", meeting.peer,
                      describe(meeting.entry)));
}

bool Watch::claim_last_word() {
  const auto listen = [&] {
    while (const std::optional<Note> note = post_.poll()) {
      if (note->kind == Note::ending) lowest_ending_ = std::min(lowest_ending_, note->sender);
    }
  };
  // MPI may need several polls to take in a message that has already arrived.
  const auto listen_for = [&](double seconds) {
    for (const double end = now() + seconds; now() < end; usleep(kNapMicroseconds)) listen();
    listen();
  };
  listen_for(kSleepAfter);
  if (lowest_ending_ != kNobody) return false;
  post_.send_to_all({Note::ending});
  listen_for(kLastWordSeconds);
  return lowest_ending_ > this_process.rank;
}

std::string Watch::describe(std::uint64_t entry) const {
  const Entry* found = ledger_.entry(entry);
  if (found == nullptr) return "a collective too long ago to recall";
  const std::string scope = entry == ledger_.latest() ? Scope::current() : "";
  return to_string(*found) + (scope.empty() ? "" : " in " + scope);
}

std::string Watch::recent_calls() const {
  std::string text;
  for (std::uint64_t age = std::min(ledger_.latest(), kCallsShown); age > 0; --age) {
    text += "\n  " + describe(ledger_.latest() + 1 - age);
  }
  return text;
}

}  // namespace tessera::comm
