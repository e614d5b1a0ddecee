#include "src/array/kernels/scan.h"

#include <algorithm>

#include "src/cuda/device/scan.h"
#include "src/cuda/launch.h"

namespace tessera::cuda {
namespace {

constexpr std::int64_t kStepsInPart = 64;

void run_cumsum(const kernels::Scan& call) {
  if (call.in.numel() == 0) return;
  const std::int64_t length = call.in.size(call.dim);
  const auto in_order = [&](const Array& array) {
    if (!call.is_reversed) return rows_of(array, call.dim);
    return Rows{array.narrow(call.dim, length - 1, 1).data(), -array.stride(call.dim)};
  };
  const Iteration rows = Iteration::over_rows({&call.in, &call.out, &call.carry}, call.dim);
  const int team = rows_interleave(rows, call.in.stride(call.dim))
                       ? 1
                       : std::min(team_covering(length), kWarpThreads);
  const std::int64_t part_length = team * std::min(divide_up(length, team), kStepsInPart);
  ScanArgs args{positions_of<ScanArgs::kOperands>(rows),
                in_order(call.in),
                in_order(call.out),
                call.carry.data(),
                nullptr,
                length,
                part_length,
                divide_up(length, part_length),
                team};
  const std::int64_t blocks = blocks_for(rows.count() * args.parts * team);

  Array running;
  if (args.parts > 1) {
    const DType wide = expr::compute_type(call.out.dtype());
    const Array totals({args.parts, rows.count()}, wide, Device::cuda);
    args.totals = totals.data();
    launch({"scan", "sum_parts", {call.in.dtype(), wide}}, blocks, args);
    running = Array(totals.shape(), wide, Device::cuda);
    run_cumsum({running, totals, {}, 0, false});
    args.totals = running.data();
  }
  launch({"scan", "scan", {call.in.dtype(), call.out.dtype()}}, blocks, args);
}

const bool registered = kernels::cumsum.implement(Device::cuda, run_cumsum);

}  // namespace
}  // namespace tessera::cuda
