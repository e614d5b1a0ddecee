#include "src/array/kernels/losses.h"

#include "src/array/backend.h"
#include "src/cpu/runs.h"

namespace tessera::cpu {
namespace {

using std::int64_t;

// Calls `visit(row, position, element)` for each row whose target is here.
template <class Visit>
void for_each_target(const kernels::Rows& rows, const kernels::RowData& data,
                     const kernels::Targets& targets, const Visit& visit) {
  const int64_t* indices = targets.indices.data<int64_t>();
  for (int64_t outer = 0, row = 0; outer < rows.outer; ++outer) {
    for (int64_t inner = 0; inner < rows.inner; ++inner, ++row) {
      const int64_t target = indices[row];
      if (target == targets.ignored) continue;
      if (target < 0 || target >= targets.classes) {
        Fault& fault = *backend(Device::cpu).fault();
        if (fault.kind == Fault::none) fault = {Fault::index_out_of_range, target, targets.classes};
        continue;
      }
      const int64_t position = target - targets.first_class;
      if (position < 0 || position >= rows.length) continue;
      const int64_t offset =
          outer * data.outer_stride + position * data.stride + inner * data.inner_stride;
      visit(row, position, data.data + offset * size_of(data.dtype));
    }
  }
}

template <class T>
void pick_as(const kernels::PickTargets& call) {
  T* summary = call.summary.data<T>();
  const T* weights = call.weight.data<T>();
  const int64_t count = call.rows.count();
  std::fill_n(summary, 3 * count, T{0});
  for_each_target(call.rows, call.input, call.targets,
                  [&](int64_t row, int64_t position, const std::byte* element) {
                    summary[row] = *view_run(summary + row, element, call.input.dtype, 1, 1);
                    summary[count + row] = weights ? weights[position] : 1;
                    summary[2 * count + row] = 1;
                  });
}

template <class T>
void place_as(const kernels::PlaceTargets& call) {
  const T* values = call.values.data<T>();
  for_each_target(call.rows, call.output, call.targets,
                  [&](int64_t row, int64_t /*position*/, std::byte* element) {
                    if (call.output.dtype == dtype_of<T>()) {
                      *reinterpret_cast<T*>(element) = values[row];
                    } else {
                      write_run(element, call.output.dtype, 1, values + row, 1);
                    }
                  });
}

void pick_targets(const kernels::PickTargets& call) {
  (call.summary.dtype() == f64 ? pick_as<double> : pick_as<float>)(call);
}

void place_targets(const kernels::PlaceTargets& call) {
  (call.values.dtype() == f64 ? place_as<double> : place_as<float>)(call);
}

const bool registered = kernels::pick_targets.implement(Device::cpu, pick_targets) &&
                        kernels::place_targets.implement(Device::cpu, place_targets);

}  // namespace
}  // namespace tessera::cpu
