#pragma once

#include <tessera/dtype.h>
#include <tessera/shape.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/layout/process.h"

namespace tessera::comm {

// What a collective does, in words and as a hash that is equal on ranks that agree.
struct Subject {
  explicit Subject(std::string words);
  Subject(std::string words, std::uint64_t hash) : words(std::move(words)), hash(hash) {}

  std::string words;
  std::uint64_t hash;
};

// One collective, as this rank called it.
struct Entry {
  std::shared_ptr<const Subject> subject;
  // How many further tensors share it.
  int others = 0;
  // What each rank gives, where the subject does not say.
  std::optional<DType> dtype;
  Shape shape;
  // Of all the above.
  std::uint64_t pattern = 0;
  std::uint64_t lineage = 0;
  Caller caller;
  std::string remark;
};

// `full_tensor at train.cpp:42 (f32[8]:S0 to R on mesh 2)`.
std::string to_string(const Entry& entry);

// A round of messages between this rank and one other.
struct Meeting {
  int peer = 0;
  std::uint64_t number = 0;  // Their first is 1.
  std::uint64_t hash = 0;    // Of every collective in which the two have met, up to this one.
  std::uint64_t entry = 0;   // The serial number of its collective.
};

// This rank's recent collectives, and a running hash for each other rank. Messages carry the hash,
// so those of ranks that disagree never pair up.
class Ledger {
 public:
  static constexpr std::uint64_t kMeetingsKept = 64;

  explicit Ledger(int world_size) : peers_(world_size) {}

  // Starts a collective. The caller fills in the entry, whose serial number is `latest()`.
  Entry& add() { return entries_[++latest_ % entries_.size()]; }
  std::uint64_t latest() const { return latest_; }
  // Null once it has been forgotten.
  const Entry* entry(std::uint64_t serial) const;

  void start_round() { ++round_; }
  // Meets `peer` in this round, unless it has already.
  const Meeting& meet(int peer, std::uint64_t entry, std::uint64_t hash);
  // The latest meeting with `peer`, or one numbered 0.
  const Meeting& last_meeting(int peer) const { return peers_[peer].last; }
  // The latest ones, oldest first.
  std::vector<Meeting> meetings(int peer) const;

  // Over all ranks, these cancel by exclusive or if every pair agrees.
  std::uint64_t checksum() const;

 private:
  struct Peer {
    Meeting last;
    std::uint64_t round = 0;
    std::vector<Meeting> earlier;
  };

  std::array<Entry, 256> entries_;
  std::uint64_t latest_ = 0;
  std::uint64_t round_ = 0;
  std::vector<Peer> peers_;
};

}  // namespace tessera::comm
