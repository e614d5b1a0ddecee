#pragma once

#include <tessera/extend/mode.h>

namespace tessera {

struct StackedMode {
  Mode* mode;
  std::optional<Infrastructure> place;
};

// A thread's modes, bottom first. A handler hides those from its own upwards by lowering `depth`.
struct ModeStack {
  const StackedMode* modes = nullptr;
  std::size_t depth = 0;
  // Those that hear of kernels and collectives, which handlers do not hide.
  const std::vector<Mode*>* listeners = nullptr;
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local ModeStack this_thread_modes;

// Leaves only the lowest `depth` modes active while it lives.
class ModeDepth {
 public:
  explicit ModeDepth(std::size_t depth) : before_(std::exchange(this_thread_modes.depth, depth)) {}
  ~ModeDepth() { this_thread_modes.depth = before_; }
  ModeDepth(const ModeDepth&) = delete;
  ModeDepth& operator=(const ModeDepth&) = delete;

 private:
  std::size_t before_;
};

}  // namespace tessera
