#pragma once

#include <tessera/call_site.h>
#include <tessera/device.h>

#include <string_view>

namespace tessera {

// Where this process stands. `run` fills it in before the program starts.
struct Process {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
  Device default_device = Device::cpu;
  // Arrays get no memory, kernels do nothing, reads give zeros and collectives only count.
  bool dry_run = false;
};

extern constinit Process this_process;

// Names the call for errors and reports. The outermost one wins: an op that is built from
// others speaks with its own name and the user's line.
class CallerScope {
 public:
  explicit CallerScope(const Caller& caller);
  ~CallerScope();
  CallerScope(const CallerScope&) = delete;
  CallerScope& operator=(const CallerScope&) = delete;

  bool is_outermost() const { return is_outermost_; }

 private:
  bool is_outermost_;
};

}  // namespace tessera
