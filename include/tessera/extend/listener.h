#pragma once

#include <tessera/extend/spec.h>

#include <chrono>
#include <vector>

namespace tessera {

/// Hears of a rank's work. `current_caller()` tells which of the user's calls it serves.
class Listener {
 public:
  /// A tensor that changes its layout.
  struct Moved {
    Spec from;
    Spec to;
  };
  /// A merge or a gather of one summary from each rank along some axes.
  struct Summaries {
    const Mesh* mesh = nullptr;
    std::uint32_t axes = 0;  ///< Bit `i` stands for axis `i`.
    std::int64_t bytes_each = 0;
  };
  /// A redistribution has `tensors`, a merge has `summaries`, and a barrier has neither.
  struct Collective {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
    std::vector<Moved> tensors = {};
    Summaries summaries = {};
  };

  /// This rank's part in one meeting of a group of ranks.
  struct Exchange {
    std::uint64_t group = 0;  ///< Equal on its members.
    Device device = Device::cpu;
    std::chrono::steady_clock::time_point start;
  };

  virtual ~Listener() = default;

  /// Once for each collective that `comm_stats` counts. It must not call ops.
  virtual void on_collective(const Collective& /*collective*/) {}
  /// When the host is done with one. A collective may take several.
  virtual void on_exchange(const Exchange& /*exchange*/) {}
  /// Before each kernel, with the arithmetic of the rank that has most to do; 0 for an op whose
  /// cost is reading and writing.
  virtual void on_kernel(double /*flops*/) {}
};

}  // namespace tessera
