#pragma once

#include "src/cuda/device/walk.cuh"

namespace tessera::cuda {

template <class Formula>
struct MapArgs {
  Feed<Formula> feed;
  Axis<Formula::kOperands> axes[Formula::kRank];
  i64 items;
};

// A thread takes `kItems` items, a block apart.
template <class Formula>
void map(const MapArgs<Formula>& args) {
  using Index = typename Formula::Index;
  const Index first = Index{blockIdx.x} * (kBlockThreads * Formula::kItems) + threadIdx.x;
  visit_items<Formula::kItems, true>(Site<Formula>{args.feed}, args.axes, first, kBlockThreads,
                                     args.items, [](Formula& formula, const auto& at) {
                                       at.each_lane([&](int lane) { formula.compute(at, lane); });
                                       formula.write(at);
                                     });
}

}  // namespace tessera::cuda
