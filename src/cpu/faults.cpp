#include "src/cpu/faults.h"

#include <atomic>

#include "src/array/backend.h"
#include "src/array/kernels/faults.h"

namespace tessera::cpu {
namespace {

void enclose_fault(const kernels::Bundles& bundles) {
  const Fault fault = peek_fault();
  for (const Array& bundle : bundles.arrays) *bundle.data<Fault>() = fault;
}

void adopt_faults(const kernels::Bundles& bundles) {
  for (const Array& bundle : bundles.arrays) adopt_fault(*bundle.data<Fault>());
}

const bool registered = kernels::enclose_fault.implement(Device::cpu, enclose_fault) &&
                        kernels::adopt_faults.implement(Device::cpu, adopt_faults);

}  // namespace

void report_out_of_range(std::int64_t index, std::int64_t bound) {
  Fault& fault = *backend(Device::cpu).fault();
  std::int32_t expected = Fault::none;
  if (!std::atomic_ref(fault.kind).compare_exchange_strong(expected, Fault::index_out_of_range)) {
    return;
  }
  fault.value = index;
  fault.bound = bound;
}

}  // namespace tessera::cpu
