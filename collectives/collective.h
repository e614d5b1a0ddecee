#pragma once

#include <tessera/run.h>

#include <functional>
#include <memory>

#include "collectives/channel.h"
#include "collectives/observer.h"
#include "collectives/transport.h"

namespace tessera::comm {

// This rank must be one of `ranks`.
Group make_group(std::vector<int> ranks);
const Group& world_group();

// Throws unless this is the thread that makes the job's collectives.
void check_thread();

// This rank's counters.
extern constinit CommStats counted;

// Counts one collective of a group of several ranks. The observer, if there is one, hears of it
// and of the bytes that are counted while this lives.
class Counting {
 public:
  explicit Counting(const Group& group, const Observer::Summaries& summaries = {});
  ~Counting();
  Counting(const Counting&) = delete;
  Counting& operator=(const Counting&) = delete;

 private:
  CommStats before_ = counted;
  Observer::Summaries summaries_;
};

// What ranks must agree on, and how the collective is to run.
struct Terms {
  const std::shared_ptr<const Subject>& subject;
  // An array of the shape and dtype that each rank gives, if the subject does not say.
  const Array* each = nullptr;
  // How many more tensors take part, and a hash of their subjects.
  int others = 0;
  std::uint64_t others_hash = 0;
  std::uint64_t lineage = 0;
  // Whether no rank sends more in a round than shared memory holds, and no other collective comes
  // between the rounds.
  bool fits_shared_memory = false;
  // Whether its bytes count.
  bool is_counted = true;
};

// One collective of a group, run as rounds on a `Channel`: recorded, logged and checked. In a dry
// run it only counts. All members make one, even those that exchange nothing.
class Collective {
 public:
  Collective(const Group& group, Device device, const Terms& terms);
  ~Collective();
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  // Whether a collective whose terms allow it would go through shared memory.
  static bool can_share_memory(const Group& group, Device device);
  // The most that a rank may send in a round if it does, for each of two phases.
  static std::int64_t shared_round_bytes();
  // What one tensor of `dimensions` may add to that, beyond its own bytes.
  static std::int64_t shared_slack(const Group& group, int dimensions);

  void send(std::span<const int> peers, Array part);
  void receive(int peer, Array into);
  void expect(int peer, const Shape& shape, DType dtype);
  void start() { channel_->start(); }
  std::span<const Array> finish() { return channel_->finish(); }
  void end_round() { channel_->end_round(); }
  // A whole round in which nothing is expected.
  void exchange();

 private:
  std::unique_ptr<Channel> own_channel_;
  Channel* channel_ = nullptr;
  CommStats uncounted_;
  CommStats& stats_;
  std::optional<Observer::Exchange> observed_;
};

// Returns once every member has called it.
void barrier_among(const Group& group, const std::shared_ptr<const Subject>& subject);

// Combines a number from each rank of the job, by an associative `fold`. It is a barrier too.
std::uint64_t fold_over_job(const std::shared_ptr<const Subject>& subject, std::uint64_t value,
                            const std::function<std::uint64_t(std::uint64_t, std::uint64_t)>& fold,
                            bool is_counted);

}  // namespace tessera::comm
