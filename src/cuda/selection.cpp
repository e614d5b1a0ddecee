#include "src/array/kernels/selection.h"

#include "src/cuda/device/selection.h"
#include "src/cuda/launch.h"

namespace tessera::cuda {
namespace {

using std::int64_t;

// What one thread of `find_first` reads at most.
constexpr int kLongestScan = 128;

void run_select_first(const kernels::Selection& call) {
  if (call.indices.numel() == 0) return;
  const int64_t length = call.in.size(call.dim), k = call.indices.size(call.dim);
  const Iteration rows = Iteration::over_rows({&call.in, &call.indices}, call.dim);
  const DType word = size_of(call.in.dtype()) == 8 || length >> 31 ? i64 : i32;
  SelectionArgs args{};
  args.rows = positions_of<SelectionArgs::kOperands>(rows);
  args.in = rows_of(call.in, call.dim);
  args.indices = rows_of(call.indices, call.dim);
  args.length = length;
  args.start = call.start;
  args.is_descending = call.order.is_descending;
  args.is_nan_first = call.order.is_nan_first;

  Array from, to;
  const auto begin_step = [&](int64_t runs, int64_t longest) {
    from = to;
    args.from = args.to;
    const int64_t kept = std::min(longest, k);
    to = runs > 1 ? Array({rows.count(), runs, kept, 2}, word, Device::cuda) : Array();
    args.to = {to.data(), runs, kept};
  };
  if (k == 1) {
    args.team = rows_interleave(rows, args.in.step) ? 1 : team_covering(divide_up(length, 8));
    args.tile = args.team * kLongestScan;
    begin_step(divide_up(length, args.tile), 1);
    launch({"selection", "find_first", {call.in.dtype(), word}},
           blocks_for(rows.count() * args.to.count * args.team), args);
  } else {
    args.tile = std::min<int64_t>(covering(length), kBlockEntries);
    begin_step(divide_up(length, args.tile), args.tile);
    args.kept_tile = covering(args.to.length);
    launch({"selection", "sort_tiles", {call.in.dtype(), word}},
           divide_up(rows.count() * args.to.count * args.tile, kBlockEntries), args);
  }
  while (args.to.count > 1) {
    begin_step(divide_up(args.to.count, 2), 2 * args.to.length);
    launch({"selection", "merge_runs", {word}},
           blocks_for(rows.count() * 2 * args.to.count * args.from.length), args);
  }
}

const bool registered = kernels::select_first.implement(Device::cuda, run_select_first);

}  // namespace
}  // namespace tessera::cuda
