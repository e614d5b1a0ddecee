#pragma once

#include <array>
#include <memory>
#include <vector>

#include "collectives/channel.h"
#include "collectives/peer_memory.h"
#include "collectives/watch.h"

namespace tessera::comm {

// The channel between ranks of one host, which read each other's pieces in place, straight into
// their results. A large piece is lent where it lies. Any other is packed into its sender's outbox,
// once however many ranks want it. One collective uses the channel at a time.
class SharedChannel final : public Channel {
 public:
  // The most that a rank sends in each phase of a round, not counting `slack`.
  std::int64_t round_bytes() const { return round_bytes_; }
  // Whether the host's ranks keep their large tensors where the others can read them.
  bool lends() const { return lends_; }
  // What padding and bookkeeping may add to one tensor's share of a round.
  static std::int64_t slack(int group_size, int dimensions);

  // Collective over `host`, whose members are `ranks` of the job. Null where the system
  // keeps them from each other's memory.
  static std::unique_ptr<SharedChannel> open(MPI_Comm host, const std::vector<int>& ranks,
                                             Watch& watch);

  // Whether this rank is the first of its host to ask.
  bool claim_last_word();

  void begin_collective(const Handshake& handshake) { handshake_ = handshake; }
  // If an exception has cut a round short, it takes back what that has lent.
  void end_collective() noexcept;
  void send(std::span<const int> peers, Array part) override;
  void receive(int peer, Array into) override;
  void expect(int peer, const Shape& shape, DType dtype) override;
  void start() override;
  std::span<const Array> finish() override;
  void end_round() override;

  // The other ranks may go on using theirs.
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

  SharedChannel(std::unique_ptr<PeerMemory> memory, const std::vector<int>& ranks, bool lends,
                Watch& watch);
  void wait_for_slot(int slot);
  std::uint32_t put(Array part);
  Array take(Neighbour& sender, std::uint32_t place, const Array& like);
  void check_loans();
  void forget_round();
  std::int64_t reserve(std::int64_t bytes);
  void add_incoming(int peer, Array array, bool is_expected);
  void wait_for_notice(Neighbour& sender);

  std::unique_ptr<PeerMemory> memory_;
  bool lends_;
  std::int64_t round_bytes_;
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
  // Kept until their readers are done.
  std::vector<Array> lent_;
};

}  // namespace tessera::comm
