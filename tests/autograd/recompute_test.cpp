#include <tessera/modes.h>

#include "tests/autograd/spy.h"

namespace tessera::test {
namespace {

using Block = std::function<Tensor(const Tensor&)>;

// Two blocks that share a weight, and draw from the mesh's generator and from their own.
struct Model {
  Tensor block(const Tensor& x) {
    Tensor hidden = dropout(gelu(linear(layer_norm(x, {8}), weight)), {.p = 0.25});
    hidden = dropout(softmax(hidden * gain, -1), {.p = 0.25, .generator = &generator});
    return mul_(hidden, hidden) + x;
  }

  Tensor loss(const std::function<Tensor(const Block&, const Tensor&)>& call) {
    manual_seed(3);
    const Block once = [this](const Tensor& x) { return block(x); };
    return sum(pow(call(once, call(once, by_rows(Arbitrary(2).normal({5, 8})))), 2));
  }

  Tensor weight = parameter(Arbitrary(0).normal({8, 8}));
  Tensor raw_gain = parameter(Arbitrary(1).normal({8}));
  Tensor gain = exp(raw_gain);
  Generator generator{9};
};

Tensor plainly(const Block& block, const Tensor& x) { return block(x); }
Tensor recomputed(const Block& block, const Tensor& x) { return recompute(block, x); }
Tensor nested(const Block& block, const Tensor& x) {
  return recompute([block](const Tensor& in) { return recompute(block, in * 1); }, x);
}

TEST_CASE("recomputing changes no bit, no random number and no collective") {
  const auto call = GENERATE(&recomputed, &nested);
  const bool is_lowered = GENERATE(false, true);
  const auto run = [&](Model& model, auto* how) {
    Tensor loss;
    {
      Autocast autocast(bf16);
      std::optional<ModeScope> scope;
      if (is_lowered) scope.emplace(autocast);
      loss = model.loss(how);
    }
    const Generator before = mesh_generator();
    const std::int64_t collectives = traffic_of([&] { loss.backward(); }).collectives;
    CHECK(mesh_generator() == before);
    return collectives;
  };
  Model plain, model;
  CHECK(run(model, call) == run(plain, &plainly));
  CHECK(model.generator == plain.generator);
  CHECK_SAME(model.weight.grad(), plain.weight.grad());
  CHECK_SAME(model.raw_gain.grad(), plain.raw_gain.grad());
}

TEST_CASE("recomputing works in a compiled function, with `grad`, and for a second derivative") {
  Model plain, compiled, twice;
  const Tensor want = grad({plain.loss(plainly)}, {plain.weight}, {}, {.create_graph = true})[0];
  compile([&] { compiled.loss(recomputed).backward(); })();
  CHECK_SAME(compiled.weight.grad(), want, 1e-4);
  const Tensor got = grad({twice.loss(recomputed)}, {twice.weight}, {}, {.create_graph = true})[0];
  CHECK_SAME(grad({sum(got * got)}, {twice.weight})[0], grad({sum(want * want)}, {plain.weight})[0],
             1e-5);
}

TEST_CASE("only the inputs are kept, each block runs twice, and all is freed", "[dry]") {
  const Tensor w = ones({4096}, {.requires_grad = true});
  const std::int64_t before = bytes_in_use(), each = 4096 * 4;
  std::vector<std::string> scopes;
  std::vector<Tensor> values = {w, Tensor()};
  for (int layer = 0; layer < 3; ++layer) {
    const Scope scope(fmt::format("layer{}", layer));
    values = recompute(
        [&](const std::vector<Tensor>& in) {
          scopes.push_back(Scope::current());
          Tensor x = in[0];
          for (int i = 0; i < 10; ++i) x = sin(x);
          return std::vector{x, in[1]};
        },
        values);
  }
  CHECK(bytes_in_use() - before == 3 * each);
  const Scope elsewhere("elsewhere");
  CHECK(peak_of([&] { sum(values[0]).backward(); }) < 14 * each);
  CHECK(scopes ==
        std::vector<std::string>{"layer0", "layer1", "layer2", "layer2", "layer1", "layer0"});
  CHECK(bytes_in_use() - before == 2 * each);
}

TEST_CASE("running statistics are updated once") {
  const Tensor x = by_rows(tensor({{1.0F}, {3.0F}})).requires_grad_();
  const Tensor mean = zeros({1}), variance = ones({1});
  const Block normalize = [&](const Tensor& in) {
    return batch_norm(in, mean, variance, {.training = true, .momentum = 0.5});
  };
  sum(recompute(normalize, x) + recompute(normalize, x)).backward();
  CHECK_SAME(mean, tensor({1.5F}));
}

TEST_CASE("a second run that would differ from the first is an error") {
  const Tensor w = ones({3}, {.requires_grad = true});
  const Tensor shift = zeros({3});
  int repeats = 1;
  const auto loss_from = [&](const Tensor& input) {
    return sum(recompute(
        [&](Tensor x) {
          for (int i = 0; i < repeats; ++i) x = sin(x + shift);
          return x;
        },
        input));
  };
  const auto says = [](const char* cause) {
    return Catch::Matchers::Predicate<std::string>([cause](const std::string& message) {
      return message.find(cause) != std::string::npos &&
             message.find("`recompute` was given at recompute_test.cpp") != std::string::npos;
    });
  };
  Tensor loss = loss_from(w);
  repeats = 2;
  CHECK_THROWS_WITH(loss.backward(), says("another course"));
  loss = loss_from(w);
  shift.fill_(1);
  CHECK_THROWS_WITH(loss.backward(), says("changed in place"));
  const Tensor input = w * 2;
  loss = loss_from(input);
  add_(input, 1);
  CHECK_THROWS_WITH(loss.backward(), says("changed in place"));
  {
    Spy spy([](const Call&) {});
    loss = loss_from(w);
  }
  CHECK_THROWS_WITH(loss.backward(), says("has been destroyed"));
}

}  // namespace
}  // namespace tessera::test
