#include "src/array/kernels/faults.h"

#include "src/array/backend.h"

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
}  // namespace tessera::cpu
