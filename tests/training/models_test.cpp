#include "tests/training/models.h"

#include <cmath>

namespace tessera::test {
namespace {

std::vector<ModelOptions> all_styles() {
  return {{.dtype = f64},
          {.dtype = f64, .fully_sharded = true, .sequence_parallel = true, .dropout = 0.25},
          {.dtype = f64, .fully_sharded = true, .keep_gathered = true},
          {.dtype = f64, .fully_sharded = true, .recompute = true, .dropout = 0.25}};
}

TEST_CASE("neither mesh nor style changes parameters, loss or gradients") {
  const int family = GENERATE(0, 1, 2), style = GENERATE(0, 1, 2, 3);
  const std::int64_t batch = (family + style) % 2 == 0 ? 5 : 1;
  const Config config = tiny_configs()[family];
  const ModelOptions options = all_styles()[style];
  const LanguageModel alone =
      shaken_model(config, own_mesh(), {.dtype = f64, .dropout = options.dropout});
  const Tensor want = random_loss(alone, batch);
  want.backward();
  for (const Mesh& mesh : model_meshes()) {
    CAPTURE(mesh, family, style);
    const LanguageModel model = shaken_model(config, mesh, options);
    const Tensor loss = random_loss(model, batch);
    loss.backward();
    CHECK_SAME(loss, want, 1e-12);
    for (const auto& [name, got] : model.parameters().named()) {
      CAPTURE(name);
      CHECK_SAME(got, alone.parameters().at(name));
      CHECK_SAME(got.grad(), alone.parameters().at(name).grad(), 1e-12);
    }
  }
}

TEST_CASE("gathered weights follow the optimizer, compiled or not") {
  const int style = GENERATE(1, 2, 3);
  const bool fuses = GENERATE(false, true);
  CAPTURE(style, fuses);
  const auto losses = [&](const Mesh& mesh, const ModelOptions& options) {
    const LanguageModel model = shaken_model(tiny_configs()[2], mesh, options);
    nn::AdamW optimizer(model.parameters(), {.lr = 0.05});
    const auto loss_of = compile([&] { return random_loss(model, 3); }, {.fuse = fuses});
    std::vector<double> values;
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      // Accumulating and evaluating change the order in which the layers come.
      for (int pass = 0; pass <= step % 2; ++pass) loss_of().backward();
      optimizer.step();
      const NoGrad no_grad;
      if (step > 1) values.push_back(loss_of().item<double>());
    }
    return tensor(values);
  };
  const ModelOptions options = all_styles()[style];
  CHECK_SAME(losses(model_meshes().back(), options),
             losses(own_mesh(), {.dtype = f64, .dropout = options.dropout}), 1e-7);
}

TEST_CASE("a token's logits depend on no later token, and a cache changes none") {
  const LanguageModel model = shaken_model(
      tiny_configs()[GENERATE(0, 1, 2)], model_meshes().back(),
      {.dtype = f64, .fully_sharded = true, .sequence_parallel = GENERATE(false, true)});
  const Tensor tokens = random_tokens(model, 3, 1), all = model.logits(tokens);
  CHECK_SAME(model.logits(narrow(tokens, 1, 0, 3)), narrow(all, 1, 0, 3), 1e-12);
  LanguageModel::Cache cache;
  std::int64_t seen = 0;
  for (const std::int64_t count : {1, 1, 2, 1}) {
    const Tensor next = model.next_logits(narrow(tokens, 1, seen, count), cache);
    seen += count;
    CHECK_SAME(next, select(all, 1, seen - 1), 1e-12);
  }
  CHECK_THROWS_WITH(model.next_logits(narrow(tokens, 1, 0, 1), cache), Mentions("at most 0"));
}

TEST_CASE("heads stay whole and are shared out evenly") {
  const std::int64_t heads = GENERATE(2, 4, 5);
  const LanguageModel model(
      {.vocab = 3, .context = 2, .layers = 1, .heads = heads, .width = heads * 6},
      Mesh({{"tp", world_size()}}));
  const std::int64_t rows = model.parameters().at("h.0.attn.q.weight").local_shape()[0];
  CHECK(rows % 6 == 0);
  CHECK(std::abs(rows / 6 * world_size() - heads) < world_size());
}

TEST_CASE("gradients match finite differences") {
  const LanguageModel model = shaken_model(tiny_configs()[GENERATE(0, 1)], model_meshes().back());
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

TEST_CASE("bf16 products keep f32 weights and gradients, near those of f32") {
  const Config config = tiny_configs()[GENERATE(0, 1)];
  const LanguageModel exact = shaken_model(config, own_mesh(), {});
  const Tensor want = random_loss(exact, 4);
  want.backward();
  for (const Mesh& mesh : model_meshes()) {
    CAPTURE(mesh);
    const LanguageModel model = shaken_model(
        config, mesh, {.compute_dtype = bf16, .fully_sharded = true, .sequence_parallel = true});
    CHECK(model.logits(random_tokens(model, 1, 1)).dtype() == bf16);
    const Tensor loss = random_loss(model, 4);
    loss.backward();
    CHECK_SAME(loss, want, 0.01);
    for (const auto& [name, got] : model.parameters().named()) {
      CAPTURE(name);
      CHECK_SAME(got.grad(), exact.parameters().at(name).grad(), 0.02);
    }
  }
}

TEST_CASE("it learns to copy, which takes attention") {
  constexpr std::int64_t kLength = 8, kBatch = 32, kIgnored = -100;
  manual_seed(4);
  const LanguageModel model(
      {.vocab = 16, .context = 2 * kLength - 1, .layers = 1, .heads = 4, .width = 32},
      model_meshes().back());
  // Fresh random tokens come twice, and only the second time counts. Guessing scores ln 16 = 2.8.
  const auto next_loss = [&] {
    const Tensor random = randint(0, 16, {kBatch, kLength}, model.batch_layout());
    const Tensor tokens = slice(cat({random, random}, 1), 1, 0, -1);
    return model.loss(tokens, slice(cat({full_like(random, kIgnored), random}, 1), 1, 1, {}));
  };
  CHECK(next_loss().item<float>() > 2.5);
  nn::AdamW optimizer(model.parameters(), {.lr = 5e-3});
  for (int step = 0; step < 200; ++step) {
    optimizer.zero_grad();
    next_loss().backward();
    nn::clip_grad_norm_(model.parameters().tensors(), 1);
    optimizer.step();
  }
  CHECK(next_loss().item<float>() < 0.1);
}

TEST_CASE("a model refuses what does not fit") {
  const Mesh mesh({{"tp", world_size()}});
  const Config tiny = tiny_configs()[0];
  CHECK_THROWS_WITH(LanguageModel({.heads = 7}, mesh), Mentions("7 heads do not divide"));
  CHECK_THROWS_WITH(LanguageModel({.heads = 0}, mesh), Mentions("heads must be from 1"));
  CHECK_THROWS_WITH(LanguageModel({.key_heads = 6}, mesh), Mentions("a key for each head"));
  CHECK_THROWS_WITH(LanguageModel(tiny, Mesh({{"pp", world_size()}})),
                    Mentions("unknown axis 'pp'"));
  const LanguageModel model(tiny, mesh);
  CHECK_THROWS_WITH(model.logits(zeros({1, 6}, {.dtype = i64})), Mentions("at most 5"));
  CHECK_THROWS_WITH(model.loss(zeros({2, 3}, {.dtype = i64}), zeros({3, 2}, {.dtype = i64})),
                    Mentions("one target for each token"));
}

}  // namespace
}  // namespace tessera::test
