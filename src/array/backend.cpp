#include "src/array/backend.h"

#include <tessera/error.h>

#include <array>
#include <atomic>
#include <mutex>

#include "src/array/kernel.h"
#include "src/array/ordering.h"

namespace tessera {
namespace {

struct Registered {
  Backend* backend = nullptr;
  std::atomic<bool> is_used = false;
};

constinit std::array<Registered, 2> backends;
constinit Fault adopted;
// So that one thread alone throws a fault.
constinit std::mutex fault_mutex;

std::vector<const KernelSlot*>& kernel_slots() {
  static std::vector<const KernelSlot*> slots;
  return slots;
}

}  // namespace

bool register_backend(Device device, Backend& backend) {
  backends[static_cast<int>(device)].backend = &backend;
  return true;
}

bool is_available(Device device) {
  Backend* found = backends[static_cast<int>(device)].backend;
  return found != nullptr && found->device_count() > 0;
}

Backend& backend(Device device) {
  Registered& entry = backends[static_cast<int>(device)];
  if (!entry.is_used.load(std::memory_order_relaxed)) {
    require(entry.backend != nullptr,
            "device {} was asked for, but this build of Tessera has no CUDA: rebuild it where the "
            "CUDA toolkit and NCCL are installed, or use the CPU",
            device);
    require(is_available(device),
            "device {} was asked for, but this host has no usable GPU or no driver: use the CPU",
            device);
    entry.is_used = true;
  }
  return *entry.backend;
}

void synchronize_devices() {
  if (has_queues()) synchronize_queues();
  for (Registered& entry : backends) {
    if (entry.is_used) entry.backend->synchronize();
  }
}

Fault peek_fault() {
  for (Registered& entry : backends) {
    if (entry.is_used && entry.backend->fault()->kind != Fault::none)
      return *entry.backend->fault();
  }
  return adopted;
}

void adopt_fault(const Fault& fault) {
  if (fault.kind == Fault::none) return;
  const std::lock_guard lock(fault_mutex);
  if (adopted.kind == Fault::none) adopted = fault;
}

void throw_if_faulted() {
  if (peek_fault().kind == Fault::none) return;
  const std::lock_guard lock(fault_mutex);
  const Fault fault = peek_fault();
  if (fault.kind == Fault::none) return;
  adopted = {};
  for (Registered& entry : backends) {
    if (entry.is_used) *entry.backend->fault() = {};
  }
  switch (fault.kind) {
    case Fault::index_out_of_range:
      fail("an index or a target of {} is out of range: expected at least 0 and less than {}",
           fault.value, fault.bound);
    case Fault::division_by_zero:
      fail("an integer was divided by zero");
    case Fault::negative_norm:
      fail("a negative value cannot become a pending norm");
    default:
      fail("a matrix factorization did not converge: the matrix may hold NaN or infinity");
  }
}

const std::vector<const KernelSlot*>& KernelSlot::all() { return kernel_slots(); }

bool KernelSlot::fill(Device device, Untyped function) {
  if (functions_ == decltype(functions_){}) kernel_slots().push_back(this);
  functions_[static_cast<int>(device)] = function;
  return true;
}

void KernelSlot::throw_missing(Device device) const {
  fail("kernel '{}' is not built for device {}", name_, device);
}

}  // namespace tessera
