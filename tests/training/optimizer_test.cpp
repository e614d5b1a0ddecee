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
