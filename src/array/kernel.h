#pragma once

#include <tessera/device.h>

#include <array>
#include <string_view>
#include <vector>

#include "src/layout/process.h"

namespace tessera {

class KernelSlot {
 public:
  constexpr explicit KernelSlot(std::string_view name) : name_(name) {}

  std::string_view name() const { return name_; }
  bool exists_for(Device device) const { return functions_[static_cast<int>(device)] != nullptr; }

  // Every kernel that some device implements.
  static const std::vector<const KernelSlot*>& all();

 protected:
  using Untyped = void (*)();

  bool fill(Device device, Untyped function);
  Untyped function_for(Device device) const {
    if (!exists_for(device)) [[unlikely]]
      throw_missing(device);
    return functions_[static_cast<int>(device)];
  }

 private:
  [[noreturn]] void throw_missing(Device device) const;

  std::string_view name_;
  std::array<Untyped, 2> functions_ = {};
};

// A piece of local work that each device implements. A header in `kernels/` declares it,
//
//   inline constinit Kernel<const Array& /*out*/, const Array& /*in*/> softmax{"softmax"};
//
// each back end fills it in while the library loads,
//
//   const bool registered = kernels::softmax.implement(Device::cpu, run_softmax);
//
// and calls go to the device of the first argument. Kernels are deterministic, take any strides
// unless their header says otherwise, and accept empty arrays.
template <class First, class... Rest>
class Kernel : public KernelSlot {
 public:
  using Function = void (*)(First, Rest...);
  using KernelSlot::KernelSlot;

  bool implement(Device device, Function function) {
    return fill(device, reinterpret_cast<Untyped>(function));
  }

  void operator()(First first, Rest... rest) const {
    if (this_process.dry_run) return;
    reinterpret_cast<Function>(function_for(first.device()))(first, rest...);
  }
};

}  // namespace tessera
