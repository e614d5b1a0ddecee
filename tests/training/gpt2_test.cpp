#include <cmath>

#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using models::Gpt2;
using models::Gpt2Config;

// Three ranks divide none of these sizes, and four are more than there are heads.
constexpr Gpt2Config kTiny = {
    .vocab = 11, .context = 5, .layers = 2, .heads = 2, .width = 8, .dtype = f64};

std::vector<Mesh> model_meshes() {
  std::vector<Mesh> meshes = {Mesh({{"dp", world_size()}}), Mesh({{"tp", world_size()}})};
  if (world_size() == 4) {
    meshes.push_back(Mesh({{"dp", 2}, {"tp", 2}}));
    meshes.push_back(Mesh({{"tp", 2}, {"dp", 2}}));
  }
  return meshes;
}

// The same parameters on any mesh. They are moved off their zeros and ones, which would hide
// mistakes, and are large enough for attention to matter.
Gpt2 shaken_model(const Gpt2Config& config, const Mesh& mesh) {
  manual_seed(3);
  Gpt2 model(config, mesh);
  const NoGrad no_grad;
  for (const Tensor& parameter : model.parameters().tensors()) {
    add_(parameter, randn_like(parameter), {.alpha = 0.3});
  }
  return model;
}

Tensor random_tokens(const Gpt2& model, std::int64_t batch, std::uint64_t seed) {
  Generator generator{seed};
  return randint(0, model.config().vocab, {batch, model.config().context}, model.batch_layout(),
                 {.generator = &generator});
}

Tensor random_loss(const Gpt2& model, std::int64_t batch) {
  return model.loss(random_tokens(model, batch, 1), random_tokens(model, batch, 2));
}

TEST_CASE("the mesh changes neither parameters nor loss nor gradients") {
  const std::int64_t batch = GENERATE(1, 5);
  const Gpt2 alone = shaken_model(kTiny, Mesh({{"dp", 1}}, {.ranks = {rank()}}));
  const Tensor want = random_loss(alone, batch);
  want.backward();
  for (const Mesh& mesh : model_meshes()) {
    CAPTURE(mesh, batch);
    const Gpt2 model = shaken_model(kTiny, mesh);
    const Tensor loss = random_loss(model, batch);
    loss.backward();
    CHECK_SAME(loss, want, 1e-12);
    for (const std::string& name : model.parameters().names()) {
      CAPTURE(name);
      const Tensor &got = model.parameters().at(name), &reference = alone.parameters().at(name);
      CHECK_SAME(got, reference);
      CHECK_SAME(got.grad(), reference.grad(), 1e-12);
    }
  }
}

TEST_CASE("a token's logits depend on no later token") {
  const Gpt2 model = shaken_model(kTiny, model_meshes().back());
  const Tensor tokens = random_tokens(model, 3, 1);
  CHECK_SAME(model.logits(narrow(tokens, 1, 0, 3)), narrow(model.logits(tokens), 1, 0, 3), 1e-12);
}

TEST_CASE("heads stay whole and are shared out evenly") {
  const std::int64_t heads = GENERATE(1, 4, 5);
  const Gpt2 model({.vocab = 3, .context = 2, .layers = 1, .heads = heads, .width = heads * 6},
                   Mesh({{"tp", world_size()}}));
  const std::int64_t rows = model.parameters().at("h.0.attn.q.weight").local_shape()[0];
  CHECK(rows % 6 == 0);
  CHECK(std::abs(rows / 6 * world_size() - heads) < world_size());
}

TEST_CASE("gradients match finite differences") {
  const Gpt2 model = shaken_model(kTiny, model_meshes().back());
  random_loss(model, 3).backward();
  const NoGrad no_grad;
  constexpr double kStep = 1e-5;
  for (const std::string& name : model.parameters().names()) {
    CAPTURE(name);
    // A random direction tests every element of the parameter at once.
    const Tensor& parameter = model.parameters().at(name);
    const Tensor original = parameter.clone(), direction = randn_like(parameter);
    const auto loss_at = [&](double distance) {
      parameter.copy_(original + direction * distance);
      return random_loss(model, 3).item<double>();
    };
    const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    parameter.copy_(original);
    CHECK(std::abs(sum(parameter.grad() * direction).item<double>() - slope) < 1e-7);
  }
}

// What each rank receives in one training step.
CommStats traffic_of_step(const Gpt2& model, std::int64_t batch) {
  nn::AdamW optimizer(model.parameters().tensors());
  return traffic_of([&] {
    random_loss(model, batch).backward();
    nn::clip_grad_norm_(model.parameters().tensors(), 1);
    optimizer.step();
  });
}

std::int64_t bytes_of_all_reduce(const Shape& shape, const Mesh& mesh) {
  const Tensor parts = zeros(shape, {mesh, {Partial()}});
  return traffic_of([&] { redistribute(parts, Layout::replicated(mesh)); }).bytes_received;
}

TEST_CASE("under tp a step moves activations and summaries, and neither logits nor weights") {
  if (world_size() == 1) return;
  const Mesh mesh({{"tp", world_size()}});
  // A table that is small beside the batch must stay in place too.
  const std::int64_t vocab = GENERATE(257, 1000), batch = GENERATE(3, 200),
                     others = world_size() - 1;
  CAPTURE(vocab, batch);
  const Gpt2Config config = {.vocab = vocab, .context = 8, .layers = 2, .heads = 4, .width = 32};
  const CommStats moved = traffic_of_step(Gpt2(config, mesh), batch);

  // In each direction the input of every layer norm is added up once.
  const std::int64_t all_reduces = 2 * (2 * config.layers + 1);
  // For each token: the largest logit, the sum of exponentials and three numbers on its target.
  const std::int64_t loss_summary = batch * config.context * 5 * sizeof(float);
  const std::int64_t norm_summary = 2 * sizeof(double);
  CHECK(moved.collectives == all_reduces + 2);
  CHECK(moved.bytes_received ==
        all_reduces * bytes_of_all_reduce({batch, config.context, config.width}, mesh) +
            others * (loss_summary + norm_summary));
}

TEST_CASE("under dp a step moves the gradients once, and nothing that grows with the batch") {
  if (world_size() == 1) return;
  const Mesh mesh({{"dp", world_size()}});
  const Gpt2Config config = {.vocab = 257, .context = 8, .layers = 2, .heads = 4, .width = 32};
  const Gpt2 model(config, mesh);
  const std::int64_t loss_summary = 2 * sizeof(float), norm_summary = 2 * sizeof(double);
  std::int64_t expected = (world_size() - 1) * (loss_summary + norm_summary);
  for (const Tensor& parameter : model.parameters().tensors()) {
    expected += bytes_of_all_reduce(parameter.shape(), mesh);
  }
  const CommStats moved = traffic_of_step(model, GENERATE(5, 50));
  CHECK(moved.collectives == 3);  // The loss, the gradients and their norm.
  CHECK(moved.bytes_received == expected);
}

TEST_CASE("it learns to copy, which takes attention") {
  constexpr std::int64_t kLength = 8, kBatch = 32, kIgnored = -100;
  manual_seed(4);
  const Gpt2 model({.vocab = 16, .context = 2 * kLength - 1, .layers = 1, .heads = 4, .width = 32},
                   model_meshes().back());
  // Fresh random tokens come twice, and only the second time counts. Guessing scores ln 16 = 2.8.
  const auto next_loss = [&] {
    const Tensor random = randint(0, 16, {kBatch, kLength}, model.batch_layout());
    const Tensor tokens = slice(cat({random, random}, 1), 1, 0, -1);
    return model.loss(tokens, slice(cat({full_like(random, kIgnored), random}, 1), 1, 1, {}));
  };
  CHECK(next_loss().item<float>() > 2.5);
  nn::AdamW optimizer(model.parameters().tensors(), {.lr = 5e-3});
  for (int step = 0; step < 200; ++step) {
    optimizer.zero_grad();
    next_loss().backward();
    nn::clip_grad_norm_(model.parameters().tensors(), 1);
    optimizer.step();
  }
  CHECK(next_loss().item<float>() < 0.1);
}

TEST_CASE("GPT-2 refuses what does not fit") {
  const Mesh mesh({{"tp", world_size()}});
  CHECK_THROWS_WITH(Gpt2({.heads = 7}, mesh), Mentions("7 heads do not divide"));
  CHECK_THROWS_WITH(Gpt2({.heads = 0}, mesh), Mentions("positive"));
  CHECK_THROWS_WITH(Gpt2(kTiny, Mesh({{"pp", world_size()}})), Mentions("unknown axis 'pp'"));
  const Gpt2 model(kTiny, mesh);
  CHECK_THROWS_WITH(model.logits(zeros({1, 6}, {.dtype = i64})), Mentions("at most 5"));
  CHECK_THROWS_WITH(model.loss(zeros({2, 3}, {.dtype = i64}), zeros({3, 2}, {.dtype = i64})),
                    Mentions("one target for each token"));
}

}  // namespace
}  // namespace tessera::test
