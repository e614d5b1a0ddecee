#pragma once

#include "src/cuda/device/primitives.cuh"

// What generated formulas are made of. `walk.cpp` writes them, and fills in these arguments word
// by word. A thread takes `kWidth` neighbours along one axis at a time: its lanes.
namespace tessera::cuda {

template <class Formula>
struct Feed {
  FaultRecord* fault;
  i64 lane_axis_size;
  // The address of each array or the first value of each index, and then the scalars.
  i64 words[Formula::kOperands + Formula::kScalars];
};

// Where each operand stands.
template <class Formula>
struct Site {
  using Index = typename Formula::Index;

  // Moves to the `item`th position of some axes, which are listed from the innermost. The size
  // of the lanes' axis counts groups of `kWidth`.
  template <bool kHasLanes, int kRank>
  void move(const Axis<Formula::kOperands> (&axes)[kRank], Index item) {
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) {
      const Index outer = dim + 1 < kRank ? quotient(item, axes[dim].size) : 0;
      Index position = item - outer * static_cast<Index>(axes[dim].size.value);
      item = outer;
      if (kHasLanes && dim == 0) {
        position *= Formula::kWidth;
        lane_strides = axes[0].strides;
        left = static_cast<Index>(feed.lane_axis_size) - position;
      }
#pragma unroll
      for (int i = 0; i < Formula::kOperands; ++i) {
        offsets[i] += position * static_cast<Index>(axes[dim].strides[i]);
      }
    }
  }

  bool has(int lane) const { return !Formula::kIsRagged || static_cast<Index>(lane) < left; }
  template <class Visit>
  void each_lane(Visit visit) const {
#pragma unroll
    for (int lane = 0; lane < Formula::kWidth; ++lane) {
      if (has(lane)) visit(lane);
    }
  }
  Index offset(int operand, int lane) const {
    return offsets[operand] + lane * static_cast<Index>(lane_strides[operand]);
  }
  template <class T>
  T* array(int operand) const {
    return reinterpret_cast<T*>(feed.words[operand]);
  }
  i64 index(int operand, int lane) const { return feed.words[operand] + offset(operand, lane); }
  template <class V>
  V scalar(int number) const {
    return from_bits<V>(feed.words[Formula::kOperands + number]);
  }

  const Feed<Formula>& feed;
  Index offsets[Formula::kOperands] = {};
  const i64* lane_strides = nullptr;
  Index left = 0;  // On the axis of the lanes, from this position on.
};

// Visits up to `kCount` items before `end`, which lie `spacing` apart. It reads the operands of all
// of them first, which keeps enough loads in flight.
template <int kCount, bool kHasLanes, class Formula, class Axes, class Visit>
void visit_items(const Site<Formula>& start, const Axes& axes, typename Formula::Index first,
                 u32 spacing, typename Formula::Index end, Visit visit) {
  Formula formulas[kCount];
  const auto each_item = [&](auto step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i * spacing >= end) continue;
      Site<Formula> at = start;
      at.template move<kHasLanes>(axes, first + i * spacing);
      step(formulas[i], at);
    }
  };
  each_item([](Formula& formula, const auto& at) { formula.read(at); });
  each_item(visit);
}

// How an array's lanes lie in memory.
enum Access { packed, repeated, strided };

template <class T, int kWidth, int kOperand, Access kAccess>
struct Operand {
  template <class Formula>
  void read(const Site<Formula>& at) {
    const T* array = at.template array<const T>(kOperand);
    if (kAccess == packed && at.has(kWidth - 1)) {
      values = load_pack<kWidth>(array + at.offsets[kOperand]);
      return;
    }
    at.each_lane([&](int lane) {
      values[lane] = kAccess == repeated && lane > 0 ? values[0] : array[at.offset(kOperand, lane)];
    });
  }

  template <class Formula>
  void write(const Site<Formula>& at) const {
    T* array = at.template array<T>(kOperand);
    if (kAccess == packed && at.has(kWidth - 1)) {
      store_pack(array + at.offsets[kOperand], values);
      return;
    }
    at.each_lane([&](int lane) { array[at.offset(kOperand, lane)] = values[lane]; });
  }

  Pack<T, kWidth> values = {};
};

}  // namespace tessera::cuda
