#include <tessera/models/language_model.h>
#include <tessera/nn.h>

#include <cmath>

#include "tests/support/tensors.h"

// Meshes here lie on GPUs, since those are the default where there are any.
namespace tessera::test {
namespace {

std::vector<float> losses_of_training(const Mesh& mesh) {
  manual_seed(3);
  const models::LanguageModel model(
      {.vocab = 37, .context = 8, .layers = 1, .heads = 2, .width = 16}, mesh);
  const std::vector<Tensor>& parameters = model.parameters().tensors();
  nn::AdamW optimizer(parameters, {.lr = 0.02});
  const Tensor tokens = randint(0, 37, {4, 8}, model.batch_layout());
  const Tensor targets = randint(0, 37, {4, 8}, model.batch_layout());
  std::vector<float> losses;
  for (int step = 0; step < 6; ++step) {
    const Tensor loss = model.loss(tokens, targets);
    optimizer.zero_grad();
    loss.backward();
    nn::clip_grad_norm_(parameters, 1);
    optimizer.step();
    losses.push_back(loss.item<float>());
  }
  return losses;
}

}  // namespace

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

TEST_CASE("training on GPUs gives the CPU's losses, and the same bits twice", "[job]") {
  const int tp = world_size() % 2 == 0 ? 2 : 1;
  const std::vector<Axis> axes = {{"dp", world_size() / tp}, {"tp", tp}};
  const std::vector<float> wanted = losses_of_training(Mesh(axes, Device::cpu));
  const std::vector<float> got = losses_of_training(Mesh(axes, Device::cuda));
  CAPTURE(got, wanted);
  CHECK(wanted.back() < wanted.front() - 0.5);
  for (std::size_t step = 0; step < got.size(); ++step)
    CHECK(std::abs(got[step] - wanted[step]) < 1e-4);
  CHECK(losses_of_training(Mesh(axes, Device::cuda)) == got);
}

}  // namespace tessera::test
