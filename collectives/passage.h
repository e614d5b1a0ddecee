#pragma once

#include <exception>

#include "collectives/route.h"

namespace tessera::comm {

// One tensor on its way: its route, and this rank's parts before and after.
struct Passenger {
  const Route* route = nullptr;
  Array source;
  Array target;
  std::uint64_t lineage = 0;
};

// Runs the routes of tensors that share their meshes as one collective. Small tensors share a
// round, and large ones take several, so that staging is bounded. The second phase of a reduction
// follows its first by one round, while the results are still in cache.
class Passage {
 public:
  enum class Mode {
    blocking,
    // Other collectives may come before `finish`. The first round is under way by then, unless it
    // goes through shared memory: there the ranks' own cores move the bytes, so nothing overlaps.
    overlapped,
  };

  // Starts it. The passengers must stay where they are until it has finished.
  Passage(std::span<const Passenger* const> passengers, Mode mode);
  // Once it has thrown, it throws the same again.
  void finish();

 private:
  // One of the even slices of all of a tensor's pieces.
  struct Slice {
    const Passenger* passenger;
    int index;
    int count;
  };
  using Slices = SmallVector<Slice, 4>;

  const Group& find_group();
  void begin();
  Slices next_slices();
  void start_round();
  void run_rounds();
  void list_first_phase(const Slice& slice);
  void list_second_phase(const Slice& slice);
  void combine(const Slice& slice, const Array*& arrived) const;

  SmallVector<const Passenger*, 4> passengers_;
  Group joint_group_;
  const Group& group_;
  const bool shares_memory_;
  const std::int64_t round_bytes_;
  std::optional<Collective> collective_;
  std::exception_ptr failure_;

  std::size_t next_passenger_ = 0;
  int next_index_ = 0;
  Slices current_;
  Slices previous_;
};

// Copies one slice of the pieces that a rank takes from itself alone.
void copy_own_pieces(const Passenger& passenger, int slice, int slices);

}  // namespace tessera::comm
