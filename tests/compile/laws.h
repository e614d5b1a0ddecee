#pragma once

#include <tessera/extend/mode.h>

#include "tests/support/layouts.h"

namespace tessera::test {

using Function = std::function<TensorList(const TensorList&)>;

// Checks that compiling changes neither the results of `function`, nor their layouts and strides,
// nor the gradients of the inputs that want one. Returns what the compiled call did.
inline CompileStats check_compiling_is_invisible(const Function& function, const TensorList& inputs,
                                                 double tolerance = 1e-5) {
  const auto compiled = compile(function);
  const TensorList got = compiled(inputs);
  const TensorList want = function(inputs);
  INFO(compiled.explain());
  REQUIRE(got.size() == want.size());
  Arbitrary any(1);
  TensorList got_roots, want_roots, seeds, parameters;
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK(got[i].layout() == want[i].layout());
    CHECK(strides_of(got[i]) == strides_of(want[i]));
    CHECK_SAME(got[i], want[i], tolerance);
    REQUIRE(got[i].requires_grad() == want[i].requires_grad());
    if (!want[i].requires_grad() || (!seeds.empty() && any.one_in(4))) continue;
    got_roots.push_back(got[i]);
    want_roots.push_back(want[i]);
    seeds.push_back(any.normal(want[i].shape(), want[i].dtype()));
  }
  for (const Tensor& input : inputs) {
    if (input.requires_grad()) parameters.push_back(input);
  }
  // Results are asked about too, since one may be computed from another.
  TensorList got_asked = parameters, want_asked = parameters;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!want[i].requires_grad()) continue;
    got_asked.push_back(got[i]);
    want_asked.push_back(want[i]);
  }
  const TensorList got_gradients = grad(got_roots, got_asked, seeds);
  const TensorList want_gradients = grad(want_roots, want_asked, seeds);
  for (std::size_t i = 0; i < got_gradients.size(); ++i) {
    INFO("gradient " << i);
    REQUIRE(got_gradients[i].defined() == want_gradients[i].defined());
    if (want_gradients[i].defined()) CHECK_SAME(got_gradients[i], want_gradients[i], tolerance);
  }
  return compiled.stats();
}

// The number of kernels that `work` runs.
inline int passes_of(const std::function<void()>& work) {
  struct Counter : Mode {
    void on_kernel(double /*flops*/) override { ++count; }
    int count = 0;
  } counter;
  const ModeScope scope(counter);
  work();
  return counter.count;
}

inline Tensor parameter(Arbitrary& any, const Shape& shape, const Layout& layout = {},
                        DType dtype = f32) {
  const Tensor whole = any.normal(shape, dtype);
  return (layout.has_mesh() ? place(whole, layout) : whole).requires_grad_();
}

inline Layout by_rows() { return {line_mesh(), {Shard(0)}}; }

inline void check_one_group(const Function& function, const TensorList& inputs,
                            double tolerance = 1e-5) {
  const CompileStats stats = check_compiling_is_invisible(function, inputs, tolerance);
  CHECK(stats.groups == 1);
  CHECK(stats.unfused == 0);
  CHECK(passes_of([&] { compile(function, {.strict = true})(inputs); }) == 1);
}

}  // namespace tessera::test
