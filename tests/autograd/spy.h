#pragma once

#include <tessera/extend.h>
#include <tessera/gradients.h>

#include "tests/support/tensors.h"

namespace tessera::test {

// Shows each op to a function while it lives.
class Spy final : public Mode {
 public:
  explicit Spy(std::function<void(const Call&)> see) : see_(std::move(see)) {}

  Tensors on_op(Call& call) override {
    see_(call);
    return dispatch(call);
  }

 private:
  std::function<void(const Call&)> see_;
  ModeScope scope_{*this};
};

inline Tensor parameter(const Tensor& whole, Placement placement = Replicate()) {
  return distribute(whole, {line_mesh(), {placement}}).requires_grad_();
}

inline Tensor by_rows(const Tensor& whole) { return distribute(whole, {line_mesh(), {Shard(0)}}); }

inline std::int64_t bytes_in_use() { return memory_stats(default_device()).in_use; }

// The most that `work` adds to that.
inline std::int64_t peak_of(const std::function<void()>& work) {
  const std::int64_t before = bytes_in_use();
  reset_peak_memory(default_device());
  work();
  return memory_stats(default_device()).peak - before;
}

}  // namespace tessera::test
