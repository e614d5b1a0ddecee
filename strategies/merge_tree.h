#pragma once

#include <vector>

#include "strategies/grid.h"

namespace tessera::routing {

// Up to this many summaries merge in one round.
inline constexpr int kMergeRadix = 8;

// One round of a merge, for one member. A run of neighbours is cut into blocks, each of which has
// merged its own summaries already, and every member learns those of the other blocks.
struct MergeRound {
  // Block `i` has the members `[bounds[i], bounds[i + 1])`.
  SmallVector<int, kMergeRadix + 1> bounds;
  int own_block = 0;
  // A member of each block, in order. For this member's own block it is itself.
  SmallVector<int, kMergeRadix> senders;
  // The members that learn this block's summary from this one.
  SmallVector<int, kMergeRadix> receivers;
};

// The rounds of member `index` in a group of `size`, first to last. All members see the same
// blocks, and so get the same bits.
SmallVector<MergeRound, 2> merge_rounds(int index, int size);

}  // namespace tessera::routing
