// When the parameters' gradients are reduced, and what that holds in memory.
#include "collectives/attempt.h"
#include "tests/autograd/spy.h"
#include "tests/collectives/hosts.h"

namespace tessera::test {
namespace {

constexpr std::int64_t kWidth = 48, kLayerBytes = kWidth * kWidth * 4;

// Layers whose weights are placed alike, and are gathered for their use. The first is used twice.
struct Stack {
  Stack(int layers, Placement placement) {
    Arbitrary any(7);
    for (int i = 0; i < layers; ++i)
      weights.push_back(parameter(any.normal({kWidth, kWidth}) / 7, placement));
  }

  Tensor loss(int batch) const {
    Tensor x = by_rows(Arbitrary(batch).normal({5, kWidth}));
    for (std::size_t i = 0; i <= weights.size(); ++i) {
      const Tensor& weight = weights[i % weights.size()];
      x = tanh(linear(x, redistribute(weight, Layout::replicated(line_mesh()))));
    }
    return sum(x * x);
  }

  std::vector<Tensor> weights;
};

TEST_CASE("buckets change no bit of a gradient, on one host and on several") {
  const Placement placement = GENERATE(Placement(Replicate()), Placement(Shard(0)));
  const Stack whole(6, placement);
  whole.loss(0).backward();
  const RanksPerHost hosts(GENERATE(0, 1));
  for (const int layers_each : {1, 2, 4}) {
    const Stack stack(6, placement);
    const Tensor loss = stack.loss(0);
    const CommStats moved =
        traffic_of([&] { loss.backward({.bucket_bytes = layers_each * kLayerBytes}); });
    CHECK(moved.collectives == (world_size() > 1 ? (6 + layers_each - 1) / layers_each : 0));
    for (int i = 0; i < 6; ++i) CHECK_SAME(stack.weights[i].grad(), whole.weights[i].grad());
  }
}

TEST_CASE("a gradient is reduced while earlier layers are still to run") {
  const Stack stack(6, Replicate());
  const RanksPerHost hosts(GENERATE(0, 1));
  int products = 0, products_before = -1;
  register_post_accumulate_grad_hook(stack.weights[5],
                                     [&](const Tensor&) { products_before = products; });
  const Tensor loss = stack.loss(0);
  const Spy spy([&](const Call& call) { products += call.op.name() == "matmul" ? 1 : 0; });
  loss.backward({.bucket_bytes = 1});
  CHECK(products == 6);
  CHECK(products_before >= 2);
  CHECK(products_before <= 4);
}

TEST_CASE("a pass that throws with buckets in flight costs no memory, and the next one is right") {
  const RanksPerHost hosts(1);
  const Stack plainly(6, Replicate()), stack(6, Replicate());
  plainly.loss(0).backward();
  const HookHandle hook =
      register_hook(stack.weights[4], [](const Tensor&) -> Tensor { fail("mine"); });
  const auto settled_bytes = [&] {
    for (const Tensor& weight : stack.weights) weight.set_grad({});
    for (int i = 0; i < 3; ++i) stack.loss(0).item<float>();
    return bytes_in_use();
  };
  const std::int64_t before = settled_bytes();
  CHECK_THROWS_WITH(stack.loss(0).backward({.bucket_bytes = 1}), Mentions("mine"));
  const std::int64_t after = settled_bytes();
  if (default_device() == Device::cpu) CHECK(after == before);
  hook.remove();
  stack.loss(0).backward();
  for (int i = 0; i < 6; ++i) CHECK_SAME(stack.weights[i].grad(), plainly.weights[i].grad());
}

TEST_CASE("sharded parameters cost their shards and the layers in flight", "[dry]") {
  constexpr int kLayers = 40;
  const RanksPerHost hosts(GENERATE(0, 1));
  const Stack stack(kLayers, Shard(0));
  // The gathered weights are held, so that freeing them hides nothing.
  const Tensor loss = stack.loss(0);
  const std::int64_t peak =
      peak_of([&] { loss.backward({.retain_graph = true, .bucket_bytes = kLayerBytes}); });
  CHECK(peak <= (kLayers / world_size() + 9) * kLayerBytes);
}

TEST_CASE("the gradient of a 16-bit copy is reduced in its parameter's precision") {
  if (world_size() == 1) return;
  const Tensor w = parameter(ones({1}), Shard(0));
  const Tensor copy = redistribute(w, Layout::replicated(line_mesh())).to(bf16);
  const Tensor rows = tensor({{256.0F}, {1.0F}}).to(bf16);
  sum(by_rows(rows) * copy).backward();
  CHECK(w.grad().item<float>() == 257);
}

TEST_CASE("accumulated gradients are reduced once") {
  const Placement placement = GENERATE(Placement(Replicate()), Placement(Shard(0)));
  const bool ends_with_read = GENERATE(false, true);
  const Stack plainly(3, placement), stack(3, placement);
  const Tensor aside = ones({kWidth}, {.requires_grad = true});
  for (int batch = 0; batch < 3; ++batch) plainly.loss(batch).backward();
  int heard = 0;
  register_post_accumulate_grad_hook(stack.weights[1], [&](const Tensor&) { ++heard; });

  std::int64_t collectives = 0;
  for (int batch = 0; batch < 3; ++batch) {
    const AccumulateGradients accumulating(batch < 2 || ends_with_read);
    Tensor loss = stack.loss(batch);
    if (batch < 2) loss = loss + sum(by_rows(ones({5, kWidth})) * aside);
    collectives += traffic_of([&] { loss.backward(); }).collectives;
  }
  if (ends_with_read) CHECK(collectives == 0);
  collectives += traffic_of([&] { stack.weights[2].grad(); }).collectives;
  collectives += traffic_of([&] { aside.grad(); }).collectives;
  CHECK(collectives == (world_size() > 1 ? 1 : 0));
  CHECK(heard == 1);
  CHECK_SAME(aside.grad(), full({kWidth}, 10.0));
  for (int i = 0; i < 3; ++i) CHECK_SAME(stack.weights[i].grad(), plainly.weights[i].grad(), 1e-5);
}

TEST_CASE("local sums follow neither a seed nor a dropped gradient, nor a rank's lone pass") {
  const Tensor w = parameter(zeros({2})), dropped = parameter(zeros({2}));
  {
    const AccumulateGradients accumulating;
    const Tensor seed = ones_like(w);
    (w + dropped).backward(seed);
    seed.fill_(7);
    sum(by_rows(ones({3, 2})) * w).backward();
  }
  dropped.set_grad({});
  if (rank() == 0) sum(ones({2}, {.requires_grad = true})).backward();
  CHECK_SAME(w.grad(), full({2}, 4.0));
  CHECK_FALSE(dropped.grad().defined());
}

TEST_CASE("ranks that use different parameters are told which") {
  if (world_size() == 1) return;
  const Tensor left = parameter(ones({2})), right = parameter(ones({2}));
  name_parameter(left, "left.weight");
  name_parameter(right, "right.weight");
  const std::optional<std::string> failure = attempt([&] {
    const Tensor used = to_local(rank() == 0 ? left : right);
    sum(from_local(used * 2, {line_mesh(), {Shard(0)}})).backward();
  });
  CHECK_THAT(failure.value_or("no error"),
             Mentions("'left.weight'") && Mentions("'right.weight'") && Mentions("rank 0"));
}

}  // namespace
}  // namespace tessera::test
