#pragma once

#include <vector>

#include "strategies/leg.h"

namespace tessera::routing {

// The most that one round stages on a rank. Larger transfers take several rounds.
inline constexpr std::int64_t kStagingBytes = 16 << 20;

// Elements `[begin, end)`, in row-major order, of a box within a rank's local array.
struct Piece {
  Box box;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

// One of `slices` even slices of a piece, as a few boxes in row-major order.
SmallVector<Box, 3> boxes_of(const Piece& piece, int slice, int slices);

struct Transfer {
  Piece piece;
  SmallVector<int, 4> ranks;
};

// One rank's share of a leg. Any two ranks list what passes between them in the same order.
struct Itinerary {
  Itinerary() = default;
  // Plans it in time that grows with the number of ranks, not with its square.
  Itinerary(const Leg& leg, int rank);

  // Pieces of the source, each with the other ranks that get it.
  std::vector<Transfer> sends;
  // Pieces of the target, each with the ranks whose parts make it, in the order in which they
  // combine. This rank may be among them; its part lies `own_shift` further on in the source.
  std::vector<Transfer> receives;
  Dims own_shift;
  // Once combined, all of `receives` go on to `partners`, whose own come back as `swaps`.
  std::vector<int> partners;
  std::vector<Transfer> swaps;
  // Whether some of the target is none of these, and so takes the combiner's identity.
  bool has_gaps = false;

  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;

  // The ranks that this one may have to do with; none if it is in neither mesh.
  std::vector<int> group;
};

// Bounds, the same on every rank, on what a rank sends and receives in either round of a leg. A
// piece that goes to several ranks counts once.
struct Load {
  Load() = default;
  explicit Load(const Leg& leg);

  std::int64_t bytes_out = 0;
  std::int64_t bytes_in = 0;
};

}  // namespace tessera::routing
