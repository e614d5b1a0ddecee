#pragma once

#include <array>
#include <memory>
#include <vector>

#include "collectives/channel.h"
#include "collectives/watch.h"

namespace tessera::comm {

// The channel between ranks of one host. Each rank has an outbox in shared memory, small enough to
// stay in cache. It packs a piece there once, however many ranks want it, and they read it in
// place, straight into their results. One collective uses it at a time.
class SharedChannel final : public Channel {
 public:
  // The most that a rank sends in each phase of a round, not counting `slack`.
  static constexpr std::int64_t kRoundBytes = 256 << 10;
  // What padding and bookkeeping may add to one tensor's share of a round.
  static std::int64_t slack(int group_size, int dimensions);

  // Collective over `host`, whose members are `ranks` of the job. Null if MPI has no such memory.
  static std::unique_ptr<SharedChannel> open(MPI_Comm host, const std::vector<int>& ranks,
                                             Watch& watch);
  // Collective.
  void close();

  // Whether this rank is the first of its host to ask.
  bool claim_last_word();

  void begin_collective(const Handshake& handshake);
  void send(std::span<const int> peers, Array part) override;
  void receive(int peer, Array into) override;
  void expect(int peer, const Shape& shape, DType dtype) override;
  void start() override;
  std::span<const Array> finish() override;
  void end_round() override;

  ~SharedChannel() override;

 private:
  // Two, so that a rank packs one round while its peers still read the last.
  static constexpr int kSlots = 2;
  struct Mailbox;
  struct Neighbour;
  struct Incoming {
    Neighbour* sender;
    Array array;
    bool is_expected;
  };

  SharedChannel(MPI_Win window, const std::vector<int>& ranks, Watch& watch);
  void wait_for_slot();
  std::int64_t reserve(std::int64_t bytes);
  void add_incoming(int peer, Array array, bool is_expected);
  void wait_for_notice(Neighbour& sender);

  MPI_Win window_;
  Watch& watch_;
  Handshake handshake_;
  std::int64_t slot_bytes_;
  std::vector<Neighbour> neighbours_;
  std::vector<int> local_rank_of_;
  Neighbour* self_ = nullptr;

  int slot_ = 0;
  std::int64_t used_ = 0;
  // For each slot, the readers of its last round.
  std::array<std::vector<Neighbour*>, kSlots> readers_;
  std::vector<Neighbour*> receivers_;
  std::vector<Neighbour*> senders_;
  std::vector<Incoming> incoming_;
  std::vector<Array> expected_;
};

}  // namespace tessera::comm
