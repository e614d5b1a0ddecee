#include "src/array/kernels/indexing.h"

#include "src/array/kernels/selection.h"
#include "src/cuda/device/indexing.h"
#include "src/cuda/launch.h"

namespace tessera::cuda {
namespace {

using kernels::Lookup;

void launch_lookup(std::string_view function, DType dtype, const Lookup& call, const Array& order,
                   std::int64_t skipped) {
  const Shape& shape = call.picked.shape();
  Iteration walk(shape);
  // `picked` keeps its stride along the dimension, so that threads follow its order in memory.
  walk.add(call.picked);
  for (const Array* array : {&call.table, &call.index, &order}) {
    walk.add(*array ? array->narrow(call.dim, 0, 1) : Array());
  }
  walk.add_index(call.dim, shape, nullptr);
  walk.simplify();

  const int pack = pack_width(dtype);
  const bool moves_packs = walk.size(0) % pack == 0 && walk.stride(LookupArgs::kIndex, 0) == 0 &&
                           walk.stride(LookupArgs::kPosition, 0) == 0 &&
                           lies_in_packs(call.picked, walk, LookupArgs::kPicked, pack) &&
                           lies_in_packs(call.table, walk, LookupArgs::kTable, pack) &&
                           call.table.stride(call.dim) % pack == 0;
  const int width = moves_packs ? pack : 1;
  LookupArgs args{positions_of<LookupArgs::kOperands>(walk, width),
                  rows_of(call.picked, call.dim),
                  rows_of(call.table, call.dim),
                  rows_of(call.index, call.dim),
                  rows_of(order, call.dim),
                  shape[call.dim],
                  call.table.size(call.dim),
                  call.start,
                  call.bound,
                  skipped,
                  fault_record()};
  for (auto& axis : args.positions.axes) {
    if (axis.strides[LookupArgs::kPosition] != 0) axis.strides[LookupArgs::kPicked] = 0;
  }
  launch({"indexing", function, {dtype, width}}, blocks_for(args.positions.count), args);
}

void run_gather(const Lookup& call) {
  if (call.picked.numel() == 0) return;
  launch_lookup("gather", bits_dtype(call.picked.dtype()), call, {}, -1);
}

void run_scatter_add(const Lookup& call, std::int64_t skipped) {
  if (call.picked.numel() == 0) return;
  Array distinct = call.index;
  for (int dim = 0; dim < distinct.rank(); ++dim) {
    if (dim != call.dim && distinct.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  const Array order(distinct.shape(), i64, Device::cuda);
  kernels::select_first({order, distinct, call.dim, {false, false}});
  launch_lookup("scatter_add", call.picked.dtype(), call, order, skipped);
}

const bool registered = kernels::gather.implement(Device::cuda, run_gather) &&
                        kernels::scatter_add.implement(Device::cuda, run_scatter_add);

}  // namespace
}  // namespace tessera::cuda
