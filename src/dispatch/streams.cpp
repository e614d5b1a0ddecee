#include "src/dispatch/streams.h"

#include <tessera/extend/local_call.h>

#include "src/array/queue.h"
#include "src/dispatch/plan.h"

namespace tessera {
namespace {

// Like a GPU's kernel, a task does not own its memory: the allocator holds that for it. Whether a
// gradient may be added to in place then does not depend on how far the worker has come.
std::vector<Array> unowned(ArrayList arrays) {
  std::vector<Array> copies;
  for (const Array* array : arrays) {
    if (!*array) {
      copies.emplace_back();
      continue;
    }
    const Storage& whole = *array->storage();
    const std::size_t bytes = whole.bytes() - (array->data() - whole.data());
    copies.push_back(Array::over(std::make_shared<Storage>(array->data(), bytes, Device::cpu),
                                 array->shape(), array->strides(), array->dtype(), Device::cpu));
  }
  return copies;
}

SmallVector<const Array*, 8> addresses(const std::vector<Array>& arrays) {
  SmallVector<const Array*, 8> list;
  for (const Array& array : arrays) list.push_back(&array);
  return list;
}

// Collectives come from the job's thread, and a plan's first run prepares what later ones share.
bool may_leave_this_thread(const Plan& plan) {
  const auto& merged = plan.chosen.merge_axes;
  return std::exchange(plan.has_run_beside_worker, true) &&
         std::all_of(merged.begin(), merged.end(), [](AxisSet axes) { return axes == 0; });
}

}  // namespace

bool run_on_worker(const Call& call, const std::shared_ptr<const Plan>& plan, ArrayList inputs,
                   ArrayList outputs, std::uint64_t lineage) {
  const std::shared_ptr<Queue>& queue = current_queue(Device::cpu);
  if (!queue || outputs.empty() || outputs[0]->device() != Device::cpu ||
      !may_leave_this_thread(*plan)) {
    for (const Array* input : inputs) before_reading(*input);
    for (const Array* output : outputs) before_writing(*output);
    return false;
  }
  for (const Array* input : inputs) {
    if (*input) order_read(*input->storage(), Device::cpu, queue);
  }
  for (const Array* output : outputs) order_write(*output->storage(), Device::cpu, queue);
  static_cast<Worker&>(*queue).submit([op = &call.op, args = call.args, plan,
                                       from = unowned(inputs), to = unowned(outputs), lineage] {
    const auto read = addresses(from), written = addresses(to);
    LocalCall local(args, *plan, read, written, lineage);
    op->implementation.kernel(args, local);
  });
  return true;
}

}  // namespace tessera
