#pragma once

#include "src/cuda/device/scan.h"
#include "src/cuda/device/team.cuh"

namespace tessera::cuda {

template <class In>
struct ScanPart {
  explicit ScanPart(const ScanArgs& args)
      : args(args),
        number(global_thread() / args.team),
        first(number / args.rows.count * args.part_length + threadIdx.x % args.team),
        at(locate(args.rows, number % args.rows.count)) {}

  bool exists() const { return number < args.rows.count * args.parts; }
  bool has(i64 step) const { return first + step < args.length; }
  Wide<In> load(i64 step) const {
    return has(step) ? widen(element<In>(args.in, at[args.kIn], first + step)) : Wide<In>{};
  }

  const ScanArgs& args;
  i64 number;
  i64 first;  // This thread's first position.
  Offsets<ScanArgs::kOperands> at;
};

template <class In, class V>
void sum_parts(const ScanArgs& args) {
  const ScanPart<In> part(args);
  V total = 0;
#pragma unroll 4
  for (i64 step = 0; step < args.part_length; step += args.team) {
    total = prim::add(total, static_cast<V>(part.load(step)));
  }
  total = Team(args.team).reduce(total, Sum());
  if (part.exists() && threadIdx.x % args.team == 0)
    static_cast<V*>(args.totals)[part.number] = total;
}

template <class In, class Out>
void scan(const ScanArgs& args) {
  using V = Wide<Out>;
  const ScanPart<In> part(args);
  V before = args.carry ? static_cast<const V*>(args.carry)[part.at[args.kCarry]] : 0;
  if (part.exists() && part.number >= args.rows.count) {
    before = prim::add(before, static_cast<const V*>(args.totals)[part.number - args.rows.count]);
  }
  V next = part.load(0);
  for (i64 step = 0; step < args.part_length; step += args.team) {
    V running = next, total = next;
    if (step + args.team < args.part_length) next = part.load(step + args.team);
    for (int distance = 1; distance < args.team; distance *= 2) {
      const V other = swap_in_warp(total, distance);
      if (threadIdx.x & distance) running = prim::add(other, running);
      total = prim::add(total, other);
    }
    if (part.has(step)) {
      element<Out>(args.out, part.at[args.kOut], part.first + step) =
          narrow<Out>(prim::add(before, running));
    }
    before = prim::add(before, total);
  }
}

}  // namespace tessera::cuda
