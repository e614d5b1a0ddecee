#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

TEST_CASE("tril and triu keep their side of any diagonal, under any layout and strides") {
  const int seed = GENERATE(range(0, 60));
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const Shape shape = {any.integer(0, 3), any.integer(1, 9), any.integer(1, 40)};
  const Tensor whole = any.small_integers(shape, any.one_in(2) ? f32 : bf16);
  Tensor x = distribute(whole, any.layout(mesh, shape, false));
  if (any.one_in(2)) x = transpose(x, any.integer(0, 1), 2);
  const std::int64_t diagonal = any.integer(-45, 45) / any.integer(1, 9);
  CAPTURE(seed, x.shape(), x.layout(), diagonal);

  const Tensor offsets = arange(x.size(2)) - unsqueeze(arange(x.size(1)), 1);
  const Tensor lower = where(le(offsets, diagonal), full_tensor(x), 0);
  CHECK_SAME(tril(x, {.diagonal = diagonal}), lower);
  CHECK_SAME(triu(x, {.diagonal = diagonal}), where(ge(offsets, diagonal), full_tensor(x), 0));
  CHECK_SAME(tril_(x, {.diagonal = diagonal}), lower);
}

}  // namespace
}  // namespace tessera::test
