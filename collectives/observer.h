#pragma once

#include <vector>

#include "strategies/cost.h"

namespace tessera {

// Hears of this rank's work while it lives. `current_caller()` tells whose work it is.
class Observer {
 public:
  struct Moved {
    Spec from;
    Spec to;
  };
  // A merge or a gather of one summary from each rank along `axes`.
  struct Summaries {
    const Mesh* mesh = nullptr;
    AxisSet axes = 0;
    std::int64_t bytes_each = 0;
  };
  // A redistribution has `tensors`, a merge has `summaries`, and a barrier has neither.
  struct Collective {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
    std::vector<Moved> tensors = {};
    Summaries summaries = {};
  };

  Observer() : outer_(std::exchange(current_, this)) {}
  virtual ~Observer() { current_ = outer_; }
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // The youngest, or null.
  static Observer* current() { return current_; }

  // Once for each collective that `comm_stats` counts.
  virtual void on_collective(const Collective& collective) = 0;
  virtual void on_kernel(double /*flops*/) {}

 private:
  static inline constinit Observer* current_ = nullptr;
  Observer* outer_;
};

}  // namespace tessera
