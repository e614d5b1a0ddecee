#pragma once

#include <tessera/extend/node.h>

namespace tessera {

// The sums of the terms that a backward pass has so far. A gradient that touches few elements adds
// itself to one of them, and hands that on in place of a term that is mostly zeros.
class RunningTotals {
 public:
  // Takes the sum for `edge` out of the pass, row-major and free to be written to. It is undefined
  // if there is none under `layout`, or the pass is being recorded.
  virtual Tensor take(const Edge& edge, const Layout& layout) = 0;

 protected:
  ~RunningTotals() = default;
};

// Those of the innermost pass that this thread is in.
[[gnu::tls_model("initial-exec")]] inline constinit thread_local RunningTotals* this_thread_totals =
    nullptr;

}  // namespace tessera
