#include "strategies/merge_tree.h"

namespace tessera::routing {
namespace {

void append_rounds(SmallVector<MergeRound, 2>& rounds, int index, int first, int size) {
  if (size == 1) return;
  const int blocks = std::min(size, kMergeRadix);
  const auto start_of = [&](int block) {
    return first + (block < blocks ? static_cast<int>(Share(size, block, blocks).begin) : size);
  };
  int own = 0;
  while (start_of(own + 1) <= index) ++own;
  const int own_size = start_of(own + 1) - start_of(own);
  const int place = index - start_of(own);
  append_rounds(rounds, index, start_of(own), own_size);

  MergeRound& round = rounds.emplace_back();
  round.own_block = own;
  for (int block = 0; block <= blocks; ++block) round.bounds.push_back(start_of(block));
  for (int block = 0; block < blocks; ++block) {
    const int start = start_of(block);
    const int members = start_of(block + 1) - start;
    round.senders.push_back(start + place % members);
    for (int other = place; block != own && other < members; other += own_size) {
      round.receivers.push_back(start + other);
    }
  }
}

}  // namespace

SmallVector<MergeRound, 2> merge_rounds(int index, int size) {
  SmallVector<MergeRound, 2> rounds;
  append_rounds(rounds, index, 0, size);
  return rounds;
}

}  // namespace tessera::routing
