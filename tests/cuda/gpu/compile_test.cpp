#include "tests/support/tensors.h"

namespace tessera::test {

TEST_CASE("compiled products, cats and reductions give the eager gradients on GPUs", "[job]") {
  Arbitrary any(0);
  const Mesh mesh = line_mesh();
  const Tensor x = distribute(any.normal({5, 8}), {mesh, {Shard(0)}}).requires_grad_();
  const Tensor weight = distribute(any.normal({8, 8}), Layout::replicated(mesh)).requires_grad_();
  const auto function = [&] {
    const Tensor hidden = gelu(linear(x, weight));
    const Tensor mixed = linear(hidden, weight) * matmul(hidden, weight);
    return amax(cat({-mixed, narrow(x, 1, 0, 3) * 3}, 1) + 1, 1) + vector_norm(x + 1);
  };
  const Tensor got = compile(function)(), want = function();
  CHECK_SAME(got, want, 1e-4);
  const std::vector<Tensor> got_gradients = grad({sum(got)}, {x, weight});
  const std::vector<Tensor> want_gradients = grad({sum(want)}, {x, weight});
  for (const int i : {0, 1}) CHECK_SAME(got_gradients[i], want_gradients[i], 1e-3);
}

}  // namespace tessera::test
