#include <tessera/nn.h>

#include <cmath>

#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using Values = std::vector<double>;

// Two axes where the ranks allow it.
Mesh grid() {
  const int columns = world_size() % 2 == 0 ? 2 : 1;
  return Mesh({{"dp", world_size() / columns}, {"tp", columns}});
}

Tensor parameter_with(const Tensor& gradient) {
  Tensor parameter = zeros_like(gradient).requires_grad_();
  parameter.set_grad(gradient);
  return parameter;
}

void check_near(const Tensor& got, const Values& want, double tolerance) {
  CHECK_SAME(got.to(f64), tensor(want, got.shape()), tolerance);
}

TEST_CASE("parameters are found by name") {
  nn::Parameters parameters;
  CHECK(parameters.add("up.weight", zeros({3, 2}, {line_mesh(), {Shard(0)}})).requires_grad());
  parameters.add("up.bias", zeros({3}));
  CHECK(parameters.at("up.bias").shape() == Shape{3});
  CHECK(parameters.numel() == 9);
  CHECK_THROWS_WITH(parameters.at("up.wieght"), Mentions("'up.weight'"));
  CHECK_THROWS_WITH(parameters.add("up.bias", zeros({3})), Mentions("already"));
}

TEST_CASE("AdamW follows its formula under any layout, and sends nothing") {
  const std::string placements =
      GENERATE(as<std::string>{}, "R,R", "S0,R", "S0,S1", "S1,S1", "R,S0");
  const DType dtype = GENERATE(f32, f64);
  CAPTURE(placements, dtype);
  manual_seed(1);
  const Tensor parameter =
      randn({3, 37}, parse_layout(grid(), placements), {.dtype = dtype, .requires_grad = true});
  const Tensor unused = ones({2}, {.requires_grad = true});
  nn::AdamW optimizer({parameter, unused},
                      {.beta1 = 0.8, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.1});

  Values want = parameter.to_vector<double>(), mean(want.size()), mean_square(want.size());
  for (int step = 1; step <= 4; ++step) {
    const double lr = 0.1 / step;
    parameter.set_grad(randn_like(parameter));
    const Values gradient = parameter.grad().to_vector<double>();
    for (std::size_t i = 0; i < want.size(); ++i) {
      mean[i] = 0.8 * mean[i] + 0.2 * gradient[i];
      mean_square[i] = 0.9 * mean_square[i] + 0.1 * gradient[i] * gradient[i];
      const double scale = std::sqrt(mean_square[i] / (1 - std::pow(0.9, step))) + 1e-3;
      want[i] -= lr * (0.1 * want[i] + mean[i] / (1 - std::pow(0.8, step)) / scale);
    }

    optimizer.set_lr(lr);
    CHECK(traffic_of([&] { optimizer.step(); }).collectives == 0);
    optimizer.zero_grad();
    CHECK_FALSE(parameter.grad().defined());
    optimizer.step();  // Without gradients it is no step.
  }
  check_near(parameter, want, dtype == f32 ? 1e-6 : 1e-13);
  check_near(unused, {1, 1}, 0);
}

TEST_CASE("AdamW keeps the moments of 16-bit parameters in f32") {
  const Tensor parameter =
      parameter_with(full({3}, 1e-4, {line_mesh(), {Shard(0)}}, {.dtype = f16}));
  nn::AdamW({parameter}, {.lr = 0.5}).step();
  check_near(parameter, {-0.5, -0.5, -0.5}, 1e-3);
}

TEST_CASE("SGD follows its formula") {
  const nn::SGDOptions options =
      GENERATE(nn::SGDOptions{.lr = 0.1}, nn::SGDOptions{.lr = 0.1, .weight_decay = 0.3},
               nn::SGDOptions{.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.3},
               nn::SGDOptions{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.3, .nesterov = true});
  manual_seed(1);
  const Tensor parameter =
      randn({3, 5}, parse_layout(grid(), "S0,S1"), {.dtype = f64, .requires_grad = true});
  nn::SGD optimizer({parameter}, options);
  Tensor want = full_tensor(parameter.detach()), velocity;
  for (int step = 1; step <= 3; ++step) {
    parameter.set_grad(randn_like(parameter));
    const Tensor slope = full_tensor(parameter.grad()) + options.weight_decay * want;
    velocity = step == 1 ? slope : options.momentum * velocity + (1 - options.dampening) * slope;
    want = want - options.lr * (options.nesterov ? slope + options.momentum * velocity : velocity);
    optimizer.step();
  }
  CHECK_SAME(parameter, want, 1e-14);
}

TEST_CASE("groups have their own options, and a schedule scales them all") {
  nn::Parameters parameters;
  for (const char* name : {"up.weight", "up.bias"}) {
    parameters.add(name, parameter_with(ones({1}, {.dtype = f64})));
  }
  nn::SGD optimizer(parameters.except("*.bias"), {.lr = 1});
  optimizer.add_group(parameters.matching("*.bias"), {.lr = 10});
  optimizer.set_schedule(nn::constant_schedule(4));
  optimizer.step();
  optimizer.set_lr(2, 0);
  optimizer.step();
  check_near(parameters.at("up.weight"), {-1 * 0.25 - 2 * 0.5}, 1e-15);
  check_near(parameters.at("up.bias"), {-10 * 0.25 - 10 * 0.5}, 1e-15);
  CHECK_THROWS_WITH(optimizer.add_group(parameters, {}), Mentions("up.weight is listed twice"));
  CHECK_THROWS_WITH(optimizer.set_lr(1, 2), Mentions("no group 2"));
  CHECK_THROWS_WITH(parameters.except("*.bais"), Mentions("matches no parameter"));
}

TEST_CASE("schedules rise, fall and stay") {
  const nn::Schedule line = nn::linear_schedule(2, 6, 0.5), wave = nn::cosine_schedule(0, 6);
  CHECK(Values{line(1), line(2), line(4), line(6), line(9)} == Values{0.5, 1, 0.75, 0.5, 0.5});
  check_near(tensor({wave(2), wave(3), wave(6), wave(7)}), {0.75, 0.5, 0, 0}, 1e-15);
  CHECK(nn::constant_schedule(0)(1) == 1);
}

TEST_CASE("an optimizer that is given another's state goes on as that one does") {
  const auto make = [](const Tensor& parameter) {
    nn::AdamW optimizer({parameter}, {.lr = 0.1});
    optimizer.set_schedule(nn::cosine_schedule(2, 9));
    return optimizer;
  };
  const Tensor first = parameter_with(tensor({1.0f, -2.0f})), second = parameter_with(first.grad());
  nn::AdamW original = make(first), restored = make(second);
  const NamedTensors from = original.state(), to = restored.state();
  for (int step = 0; step < 3; ++step) original.step();
  const NoGrad no_grad;
  for (std::size_t i = 0; i < from.size(); ++i) to[i].second.copy_(from[i].second);
  second.copy_(first);
  original.step();
  restored.step();
  CHECK_SAME(second, first);
}

TEST_CASE("AdamW refuses what it cannot use") {
  const Tensor parameter = ones({2}, {.requires_grad = true});
  CHECK_THROWS_WITH(nn::AdamW({parameter, parameter}), Mentions("twice"));
  CHECK_THROWS_WITH(nn::AdamW({parameter * 2}), Mentions("result of an op"));
  CHECK_THROWS_WITH(nn::AdamW({parameter}, {.beta2 = 1}), Mentions("beta2"));
  CHECK_THROWS_WITH(nn::AdamW({parameter}).set_lr(NAN), Mentions("lr"));
}

TEST_CASE("a step between the forward and the backward pass is an error") {
  const Tensor parameter = parameter_with(ones({2}));
  const Tensor loss = sum(parameter * parameter);
  nn::AdamW({parameter}).step();
  CHECK_THROWS_AS(loss.backward(), Error);
}

TEST_CASE("clipping takes one collective, whatever the layouts") {
  const double max_norm = GENERATE(0.5, 1000.0);
  manual_seed(2);
  std::vector<Tensor> parameters = {parameter_with(randn({5})),
                                    parameter_with(randn({}, Layout::replicated(grid()))),
                                    parameter_with(randn({0}, {line_mesh(), {Shard(0)}})),
                                    parameter_with(randn({1}, {line_mesh(), {Shard(0)}}))};
  for (const char* placements : {"R,R", "S0,R", "R,S1", "S0,S1", "S1,S1"}) {
    parameters.push_back(parameter_with(randn({3, 7}, parse_layout(grid(), placements))));
  }
  std::vector<Values> gradients;
  double squares = 0;
  for (const Tensor& parameter : parameters) {
    gradients.push_back(parameter.grad().to_vector<double>());
    for (const double value : gradients.back()) squares += value * value;
  }
  parameters.push_back(zeros({4}, {.requires_grad = true}));
  parameters.push_back(parameters[0]);  // A tied weight counts once.

  const CommStats before = comm_stats();
  const Tensor norm = nn::clip_grad_norm_(parameters, max_norm);
  CHECK((comm_stats() - before).collectives == (world_size() > 1 ? 1 : 0));
  CHECK(norm.layout().is_replicated());
  CHECK(norm.dtype() == f32);
  check_near(norm, {std::sqrt(squares)}, 1e-6);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    for (double& value : gradients[i]) value *= std::min(1.0, max_norm / std::sqrt(squares));
    check_near(parameters[i].grad(), gradients[i], 1e-6);
  }
}

TEST_CASE("the norm counts a gradient on some of the ranks once") {
  if (world_size() != 4) return;
  const Mesh front({{"x", 2}}, {.ranks = {0, 1}}), back({{"x", 2}}, {.ranks = {3, 2}});
  const std::vector<std::pair<Mesh, Mesh>> pairs = {{line_mesh(), front},
                                                    {line_mesh(), back},
                                                    {grid(), grid().sub({"tp"})},
                                                    {front, back},
                                                    {back, Mesh({{"x", 1}}, {.ranks = {0}})},
                                                    {grid().sub({"dp"}), grid().sub({"tp"})}};
  for (const auto& pair : pairs) {
    const auto on = [](const Mesh& mesh, const Tensor& whole) {
      return parameter_with(distribute(whole, Layout::replicated(mesh).with(0, Shard(0))));
    };
    const Tensor first = on(pair.first, tensor({3.0f, 0.0f, 0.0f, 0.0f}));
    const Tensor second = on(pair.second, tensor({0.0f, 4.0f}));
    CAPTURE(pair.first.ranks(), pair.second.ranks());

    const CommStats before = comm_stats();
    const Tensor norm = nn::clip_grad_norm_({first, second}, 1);
    CHECK((comm_stats() - before).collectives == 1);
    CHECK(norm.item<float>() == 5);
    if (first.mesh().contains(rank())) check_near(first.grad(), {0.6, 0, 0, 0}, 1e-6);
    if (second.mesh().contains(rank())) check_near(second.grad(), {0, 0.8}, 1e-6);
  }
}

TEST_CASE("the norm does not overflow before its value does") {
  const auto norm_of = [](double unit, DType dtype) {
    const Tensor whole = tensor({3 * unit, 4 * unit}, {.dtype = dtype});
    return nn::clip_grad_norm_({parameter_with(distribute(whole, {line_mesh(), {Shard(0)}}))}, 1);
  };
  check_near(norm_of(16000, f16), {80000}, 1e-6);
  check_near(norm_of(1e30, f32), {5e30}, 1e-6);
  check_near(norm_of(1e200, f64), {5e200}, 1e-14);
  CHECK(std::isnan(norm_of(NAN, f32).item<float>()));
  CHECK(nn::clip_grad_norm_({}, 1).item<float>() == 0);
  CHECK_THROWS_WITH(nn::clip_grad_norm_({}, -1), Mentions("max_norm"));
}

}  // namespace
}  // namespace tessera::test
