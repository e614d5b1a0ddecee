#pragma once

#include "src/cpu/threads.h"
#include "tests/support/tensors.h"

namespace tessera::test {

using Inputs = std::vector<Tensor>;
using Function = std::function<Tensor(const Inputs&)>;

// The same values, stored with two dimensions swapped.
inline Tensor swapped_in_memory(const Tensor& x, int dim0 = -1, int dim1 = -2) {
  return transpose(contiguous(transpose(x, dim0, dim1)), dim0, dim1);
}

// Under arbitrary layouts and strides, `function` and its gradients agree with `reference` on plain
// tensors in f64.
inline void check_any_layout(Arbitrary& any, const Inputs& wholes, const Function& function,
                             const Function& reference, double tolerance) {
  const Mesh mesh = any.mesh();
  Inputs exact, placed;
  std::string layouts;
  for (const Tensor& whole : wholes) {
    const bool is_real = is_floating(whole.dtype());
    exact.push_back(is_real ? whole.to(f64).clone().requires_grad_() : whole);
    Tensor x = place(whole, any.layout(mesh, whole.shape(), is_real));
    if (x.dim() > 1 && any.one_in(3)) x = swapped_in_memory(x, -2, any.integer(0, x.dim() - 1));
    placed.push_back(is_real ? x.detach().requires_grad_() : x);
    layouts += fmt::format("{}{}:{} ", x.dtype(), x.shape(), x.layout());
  }
  CAPTURE(mesh, layouts);
  const Tensor got = function(placed);
  const Tensor want = reference(exact);
  CHECK_SAME(got, want.to(wholes[0].dtype()), tolerance);
  if (!got.requires_grad()) return;
  const Tensor seed = any.small_integers(got.shape(), got.dtype());
  got.backward(seed);
  want.backward(seed.to(f64));
  for (std::size_t i = 0; i < wholes.size(); ++i) {
    CAPTURE(i);
    if (!placed[i].requires_grad()) continue;
    CHECK_SAME(placed[i].grad(), exact[i].grad().to(wholes[i].dtype()), tolerance);
  }
}

inline void check_any_thread_count(const std::function<Inputs()>& compute) {
  cpu::set_thread_count(1);
  const Inputs alone = compute();
  cpu::set_thread_count(3);
  const Inputs shared = compute();
  cpu::set_thread_count(0);
  for (std::size_t i = 0; i < alone.size(); ++i) CHECK_SAME(shared[i], alone[i]);
}

// The most memory that `work` holds at once, beyond what is in use before.
inline std::int64_t peak_of(const std::function<void()>& work) {
  reset_peak_memory();
  const std::int64_t before = memory_stats().in_use;
  work();
  return memory_stats().peak - before;
}

}  // namespace tessera::test
