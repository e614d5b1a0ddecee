#pragma once

#include "src/cuda/device/rows.cuh"

// A thread takes one row.
namespace tessera::cuda {

// The target's position in the row, or -1 if it is not here.
inline i64 position_of_target(const TargetArgs& args, i64 row) {
  const i64 target = args.targets[row];
  if (target == args.ignored) return -1;
  if (target < 0 || target >= args.classes) {
    if (args.fault) report(args.fault, FaultRecord::kIndexOutOfRange, target, args.classes);
    return -1;
  }
  const i64 position = target - args.first_class;
  return position >= 0 && position < args.length ? position : -1;
}

template <class T>
T& element_of_row(const TargetArgs& args, i64 row, i64 position) {
  return RowPlace::of(row, args.inner).start<T>(args.elements)[position * args.elements.stride];
}

template <class V, class T>
void pick_targets(const TargetArgs& args) {
  const i64 row = global_thread();
  if (row >= args.rows) return;
  const i64 position = position_of_target(args, row);
  const bool is_here = position >= 0;
  V* fields = static_cast<V*>(args.values) + row;
  fields[0] = is_here ? widen(element_of_row<T>(args, row, position)) : 0;
  fields[args.rows] =
      is_here && args.weight ? static_cast<const V*>(args.weight)[position] : is_here;
  fields[2 * args.rows] = is_here;
}

template <class V, class T>
void place_targets(const TargetArgs& args) {
  const i64 row = global_thread();
  if (row >= args.rows) return;
  const i64 position = position_of_target(args, row);
  if (position < 0) return;
  element_of_row<T>(args, row, position) = narrow<T>(static_cast<const V*>(args.values)[row]);
}

}  // namespace tessera::cuda
