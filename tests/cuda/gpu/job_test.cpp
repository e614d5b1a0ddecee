#include <cmath>

#include "tests/support/tensors.h"

// Meshes here lie on GPUs, since those are the default where there are any.
namespace tessera::test {

TEST_CASE("redistribution on GPUs preserves the global value", "[job]") {
  const int seed = GENERATE(range(0, 60));
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const Tensor whole = any.small_integers(any.shape());
  const Layout from = any.layout(mesh, whole.shape()), to = any.layout(mesh, whole.shape());
  CAPTURE(seed, mesh, whole.shape(), from, to);
  const Tensor moved = redistribute(place(whole, from), to);
  REQUIRE(moved.device() == Device::cuda);
  CHECK_SAME(moved, whole);
}

TEST_CASE("reductions across GPUs keep NaN, bools and the precision of f32", "[job]") {
  const Layout split(line_mesh(), {Shard(0)});
  CHECK(std::isnan(max(distribute(tensor({1.0f, 2.0f, 3.0f, NAN}), split)).item<float>()));
  CHECK_FALSE(all(distribute(tensor({true, true, true, false}), split)).item<bool>());
  CHECK(sum(distribute(tensor({6e4f, 6e4f, -6e4f, -6e4f}).to(f16), split)).item<float>() == 0);
}

TEST_CASE("transfers are ordered with the kernels around them", "[job]") {
  const Mesh mesh = line_mesh();
  const Tensor whole = Arbitrary(1).small_integers({300, 500});
  Tensor x = distribute(whole, {mesh, {Shard(0)}});
  // Nothing is read until the end, and each round reuses the memory that the last one freed.
  for (int round = 1; round <= 8; ++round) x = redistribute(x + 1, {mesh, {Shard(round % 2)}});
  CHECK_SAME(x, whole + 8);
}

TEST_CASE("a bad index on one GPU is an error on every rank", "[job]") {
  const Tensor table = ones({4, 8});
  const Tensor indices = distribute(tensor({1, 2, 3, 7}), {line_mesh(), {Shard(0)}});
  CHECK_THROWS_WITH(embedding(indices, table).to_vector<float>(), Mentions("out of range"));
  CHECK_THROWS_WITH(sum(embedding(indices, table)).item<float>(), Mentions("out of range"));
  CHECK(sum(embedding(clamp(indices, {.max = 3}), table)).item<float>() == 32);
}

TEST_CASE("a tensor crosses devices with its placements and its gradient", "[job]") {
  const Mesh on_cpus({{"x", world_size()}}, Device::cpu);
  Tensor x = arange(0.0, 7.0, 1.0, {on_cpus, {Shard(0)}});
  x.requires_grad_();
  const Tensor y = x.to(Device::cuda);
  CHECK(y.device() == Device::cuda);
  sum(y * y).backward();
  CHECK(x.grad().device() == Device::cpu);
  CHECK(x.grad().to_vector<float>() == std::vector<float>{0, 2, 4, 6, 8, 10, 12});
  CHECK_THROWS_WITH(x + y, Mentions("cuda"));
}

}  // namespace tessera::test
