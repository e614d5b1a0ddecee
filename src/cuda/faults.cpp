#include "src/array/kernels/faults.h"

#include "src/cuda/device/faults.h"
#include "src/cuda/launch.h"

namespace tessera::cuda {
namespace {

void launch_on(std::string_view function, std::span<const Array> bundles) {
  for (std::size_t first = 0; first < bundles.size(); first += kWarpThreads) {
    FaultArgs args{fault_record(), {}};
    for (std::size_t i = first; i < std::min(first + kWarpThreads, bundles.size()); ++i) {
      args.enclosed[i - first] = bundles[i].data<FaultRecord>();
    }
    launch({"faults", function, {}, kWarpThreads}, 1, args);
  }
}

void enclose_fault(const kernels::Bundles& bundles) { launch_on("enclose_fault", bundles.arrays); }
void adopt_faults(const kernels::Bundles& bundles) { launch_on("adopt_faults", bundles.arrays); }

const bool registered = kernels::enclose_fault.implement(Device::cuda, enclose_fault) &&
                        kernels::adopt_faults.implement(Device::cuda, adopt_faults);

}  // namespace
}  // namespace tessera::cuda
