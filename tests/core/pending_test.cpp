#include <cmath>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

Tensor sharded(const Tensor& whole) { return distribute(whole, {line_mesh(), {Shard(0)}}); }

// A pending sum of `first` on rank 0, `last` on the last rank, and zeros between.
Tensor parts(const Tensor& first, const Tensor& last) {
  const Tensor own = first * int(rank() == 0) + last * int(rank() == world_size() - 1);
  return from_local(own, {line_mesh(), {Partial()}});
}

int collectives_of(const std::function<void()>& work) { return int(traffic_of(work).collectives); }

}  // namespace

TEST_CASE("a mean weighs uneven shards rightly") {
  CHECK(mean(sharded(tensor({1.0F, 2.0F, 6.0F}))).item<float>() == Approx(3));
}

TEST_CASE("a pending sum passes through linear ops alone") {
  const Tensor total = sum(sharded(tensor({1.0F, 2.0F, 3.0F, 4.0F})), 0, {.keepdim = true});
  Tensor result;
  CHECK(collectives_of([&] {
          result = sum(cat({-total * 3, total / 2 + total - ones({1})}));
        }) == 0);
  CHECK(result.item<float>() == -16);
  CHECK((total + 10).item<float>() == 20);
  CHECK(std::isinf((parts(tensor(5.0F), tensor(0.0F)) / 0).item<float>()));
  CHECK(sum(parts(tensor({0.6F}), tensor({0.6F})), {.dtype = i64}).item<int>() == 1);
  CHECK_SAME(sum(sharded(tensor({1, 2, 0, 0}))) + tensor(16777218), tensor(16777221));
}

TEST_CASE("pending parts keep the accumulator's precision") {
  const Tensor x = sharded(tensor({6e4F, 6e4F, -6e4F, -6e4F}).to(f16));
  CHECK_SAME(sum(x), tensor(0.0F).to(f16));
  CHECK_SAME(reshape(sum(x) + sum(x), {1}).clone(), tensor({0.0F}).to(f16));
}

TEST_CASE("many readers pay for one resolution, and a write drops it") {
  const int once = world_size() > 1 ? 1 : 0;
  const Tensor x = parts(tensor({{3.0F, 0.0F}}), tensor({{0.0F, 4.0F}}));
  CHECK(collectives_of([&] {
          exp(transpose(x, 0, 1));
          tanh(x);
          relu(narrow(x, 1, 1, 1));
          x.to_vector<float>();
        }) == once);
  CHECK(x.layout().pending().has_value());
  CHECK(collectives_of([&] { redistribute(x, x.layout().resolved()); }) == once);
  narrow(x, 1, 0, 1).fill_(7);
  CHECK_SAME(x, tensor({{7.0F, 4.0F}}));
}

TEST_CASE("the backward pass shares the resolved copy of a saved result") {
  const Tensor x = sharded(tensor({3.0F, 0.0F, 0.0F, 4.0F})).requires_grad_();
  const Tensor loss = vector_norm(x) + 1;
  CHECK(collectives_of([&] { loss.backward(); }) == 0);
  CHECK_SAME(x.grad(), tensor({0.6F, 0.0F, 0.0F, 0.8F}), 1e-6);
}

TEST_CASE("the gradients of infinite norms count their ties in one collective") {
  const Tensor x =
      sharded(cat({tensor({1.0F, -7.0F}), zeros({2000}), tensor({7.0F})})).requires_grad_();
  const Tensor one = redistribute(vector_norm(x, INFINITY), Layout::replicated(line_mesh()));
  const std::vector<Tensor> many = foreach_norm(std::vector(148, x), INFINITY);
  CHECK(collectives_of([&] { one.backward(); }) <= 1);
  CHECK(collectives_of([&] { backward(many); }) <= 1);
  CHECK_SAME(x.grad(), cat({tensor({0.0F, -74.5F}), zeros({2000}), tensor({74.5F})}));
}

TEST_CASE("a write to a pending value acts on the value") {
  const Tensor total = sum(sharded(tensor({1.0F, 2.0F, 3.0F, 4.0F})));
  const std::string layout = to_string(total.layout());
  CHECK(clamp_(total, {.max = 2}).item<float>() == 2);
  CHECK(add_(total, 1).item<float>() == 3);
  CHECK(total.fill_(1).item<float>() == 1);
  CHECK(to_string(total.layout()) == layout);
}

TEST_CASE("only values that are not negative can be moved into a norm") {
  const Layout norm(line_mesh(), {NormPartial(2)});
  CHECK_SAME(redistribute(sharded(tensor({3.0F, 0.0F, NAN})), norm), tensor({3.0F, 0.0F, NAN}));
  CHECK_THROWS_WITH(full_tensor(redistribute(sharded(tensor({3.0F, -4.0F})), norm)),
                    Mentions("negative value"));
}

TEST_CASE("a write may make a pending norm negative") {
  const Tensor whole = tensor({{3.0F, 4.0F}, {0.0F, 0.25F}, {30.0F, 40.0F}});
  for (const Mesh& mesh : all_meshes()) {
    const Tensor x = distribute(whole, {mesh, std::vector<Placement>(mesh.ndim(), Shard(1))});
    for (const double order : {2.0, 1.0, 0.0, 2.5, -1.0, double(INFINITY), -double(INFINITY)}) {
      CAPTURE(order);
      const Tensor got = log_(vector_norm(x, order, 1)) -= 2;
      const Tensor want = log(vector_norm(whole, order, 1)) - 2;
      CHECK_SAME(vector_norm(got, order), vector_norm(want, order), 1e-5);
      CHECK_SAME(got, want, 1e-5);
    }
  }
}
