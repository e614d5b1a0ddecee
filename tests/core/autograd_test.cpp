#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

Tensor parameter(const Tensor& whole, Placement placement) {
  return distribute(whole, {line_mesh(), {placement}}).requires_grad_();
}

}  // namespace

TEST_CASE("gradients have their parameter's layout, add up, and are reduced together") {
  const Tensor x = distribute(tensor({{1.0F}, {2.0F}, {3.0F}}), {line_mesh(), {Shard(0)}});
  const Tensor w = parameter(tensor({1.0F, 1.0F}), Replicate());
  const Tensor b = parameter(tensor({0.0F}), Replicate());
  for (const float passes : {1.0F, 2.0F}) {
    const Tensor loss = sum(x * w + x * unsqueeze(w, 0) + b);
    CHECK(traffic_of([&] { loss.backward(); }).collectives == (world_size() > 1 ? 1 : 0));
    CHECK(w.grad().layout() == w.layout());
    CHECK_SAME(w.grad(), tensor({12.0F, 12.0F}) * passes);
    CHECK_SAME(b.grad(), tensor({6.0F}) * passes);
  }
}

TEST_CASE("gradients own their memory") {
  const Tensor a = parameter(zeros({3}), Shard(0));
  const Tensor b = parameter(zeros({3}), Shard(0));
  const Tensor seed = ones_like(a);
  (a + b).backward(seed);
  a.grad().fill_(5);
  CHECK_SAME(b.grad(), ones({3}));
  CHECK_SAME(seed, ones({3}));
}

TEST_CASE("a tensor that changed after it was saved is an error") {
  const Tensor w = parameter(ones({4}), Shard(0));
  const Tensor hidden = w * 3;
  const Tensor loss = sum(hidden * hidden);
  add_(narrow(hidden, 0, 0, 1), 1);
  CHECK_THROWS_WITH(loss.backward(),
                    Mentions("the gradient of mul") && Mentions("changed in place"));
  CHECK_THROWS_WITH(add_(w, 1), Mentions("NoGrad"));
  const Tensor once = sum(w * w);
  once.backward();
  CHECK_THROWS_WITH(once.backward(), Mentions("freed"));
}

TEST_CASE("nothing is recorded under NoGrad") {
  const Tensor w = parameter(ones({4}), Shard(0));
  {
    const NoGrad no_grad;
    CHECK_FALSE((w * 2).requires_grad());
    add_(w, 1);
  }
  sum(w * w).backward();
  CHECK_SAME(w.grad(), full({4}, 4.0));
}

TEST_CASE("writes keep their meaning in the backward pass") {
  const Tensor w = parameter(tensor({1.0F, 2.0F, 3.0F, 4.0F}), Shard(0));
  const Tensor x = w.clone();
  const Tensor tail = narrow(x, 0, 2, 2);
  const Tensor head = narrow(x, 0, 0, 2);
  mul_(head, head);
  narrow(x, 0, 3, 1).zero_();
  sum(cat({x, tail})).backward();
  CHECK_SAME(w.grad(), tensor({2.0F, 4.0F, 2.0F, 0.0F}));
}

TEST_CASE("the gradient of a replica's local copies is their sum") {
  const Mesh mesh = line_mesh();
  const Tensor w = parameter(ones({1}), Replicate());
  sum(from_local(to_local(w) * (rank() + 2), {mesh, {Shard(0)}})).backward();
  CHECK(w.grad().item<int>() == world_size() * (world_size() + 3) / 2);
}

TEST_CASE("round trips leave gradients unchanged") {
  const int seed = GENERATE(range(0, 30));
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const Shape shape = any.shape();
  const Tensor w = any.small_integers(shape).requires_grad_();
  const Tensor weights = any.small_integers(shape);
  const Tensor x = distribute(w, any.layout(mesh, shape));
  const Tensor y = redistribute(from_local(to_local(x), x.layout()), any.layout(any.mesh(), shape));
  CAPTURE(seed, mesh, shape, x.layout(), y.layout());
  CHECK_SAME(grad({sum(full_tensor(y) * weights)}, {w})[0], weights);
  CHECK_FALSE(w.grad().defined());
}

TEST_CASE("a long history neither overflows the stack nor leaks") {
  const std::int64_t before = memory_stats(default_device()).in_use;
  {
    const Tensor w = ones({1}, {.requires_grad = true});
    Tensor x = w;
    for (int i = 0; i < 50000; ++i) x = transpose(x, 0, 0);
    x.backward();
    CHECK(w.grad().item<float>() == 1);
  }
  CHECK(memory_stats(default_device()).in_use == before);
}

TEST_CASE("`grad` leaves the history before its inputs alone") {
  const Tensor w = distribute(tensor({1.0F, 2.0F}), {line_mesh(), {Shard(0)}}).requires_grad_();
  const Tensor square = w * w;
  CHECK_SAME(grad({sum(square * square)}, {square})[0], tensor({2.0F, 8.0F}));
  sum(square).backward();
  CHECK_SAME(w.grad(), tensor({2.0F, 4.0F}));
}
