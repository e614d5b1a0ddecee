#pragma once

#include <tessera/extend/op.h>

#include "src/array/ordering.h"

// Ops on streams other than the default ones.
namespace tessera {

struct Plan;

// One of these comes before this thread itself calls a kernel that reads, or writes, an array.
inline void before_reading(const Array& array) {
  if (has_queues() && array) [[unlikely]]
    order_read(*array.storage(), array.device(), direct_queue(array.device()));
}
inline void before_writing(const Array& array) {
  if (has_queues() && array) [[unlikely]]
    order_write(*array.storage(), array.device(), direct_queue(array.device()));
}

// Gives an op's kernel to the thread of the current CPU stream. If there is none, or the kernel
// has to run here, it returns false, and the arrays are ready for that.
bool run_on_worker(const Call& call, const std::shared_ptr<const Plan>& plan, ArrayList inputs,
                   ArrayList outputs, std::uint64_t lineage);

}  // namespace tessera
