#pragma once

#include <tessera/extend/array.h>

#include <span>

#include "collectives/ledger.h"

namespace tessera::comm {

// Carries a collective's arrays between ranks, in rounds. The arrays that two ranks list for each
// other pair up in order. They may have any strides; an empty one is a bare signal.
class Channel {
 public:
  virtual ~Channel() = default;

  // A round is first listed,
  virtual void send(std::span<const int> peers, Array part) = 0;
  virtual void receive(int peer, Array into) = 0;
  // (where what is expected stays in the channel's own memory, row-major,)
  virtual void expect(int peer, const Shape& shape, DType dtype) = 0;
  // then started,
  virtual void start() = 0;
  // waited for, which gives what was expected,
  virtual std::span<const Array> finish() = 0;
  // and ended, after which that is gone.
  virtual void end_round() = 0;
};

// Ties the rounds of one collective to the ledger.
class Handshake {
 public:
  Handshake() = default;
  // For the ledger's latest entry.
  Handshake(Ledger& ledger, std::uint64_t hash)
      : ledger_(&ledger), entry_(ledger.latest()), hash_(hash) {}

  void start_round() const { ledger_->start_round(); }
  const Meeting& meet(int peer) const { return ledger_->meet(peer, entry_, hash_); }

 private:
  Ledger* ledger_ = nullptr;
  std::uint64_t entry_ = 0;
  std::uint64_t hash_ = 0;
};

}  // namespace tessera::comm
