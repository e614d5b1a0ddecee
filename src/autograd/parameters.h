#pragma once

#include "src/autograd/buckets.h"

namespace tessera {

// Takes the parameters' gradients of one backward pass to their `grad()`, or keeps them as local
// sums under `AccumulateGradients`.
class Deposits {
 public:
  explicit Deposits(std::int64_t bucket_bytes);

  void add(const std::shared_ptr<Node>& parameter, Tensor gradient);
  void advance() const { buckets_.advance(); }
  // With the local sums of the parameters that this pass has not reached.
  void finish();

 private:
  Buckets buckets_;
  bool defers_;
  bool has_met_mesh_ = false;
};

}  // namespace tessera
