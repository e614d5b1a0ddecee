#include <tessera/extend.h>

#include <cmath>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

// The sum of `|x|` along each row. It would misread any dtype but f32.
void sum_magnitudes(const Arguments& /*args*/, LocalCall& call) {
  const Array input = contiguous(call.input("input"));
  fill(call.output(), 0);
  for (std::int64_t i = 0; i < input.numel(); ++i) {
    call.output().data<float>()[i / input.size(1)] += std::abs(input.data<float>()[i]);
  }
}

const Op& define(const std::string& name, Reduce pending, double gradient_factor) {
  return define_op({.schema = "check::" + name + "(Tensor input) -> Tensor",
                    .shapes = [](const Arguments& /*args*/,
                                 Rule& rule) { rule.output({rule.input("input").shape[0]}, f32); },
                    .sharding =
                        [=](const Arguments& /*args*/, Rule& rule) {
                          rule.factors("mk->m");
                          rule['k'].reduces(Partial(pending));
                        },
                    .cpu = sum_magnitudes,
                    .gradient =
                        [=](const Arguments& /*args*/, Backward& node) {
                          const Tensor grad = unsqueeze(node.grad(), 1) * gradient_factor;
                          node.set("input", where(gt(node.saved("input"), 0), grad, -grad));
                        },
                    .saves = {"input"}});
}

// One element lies nearer to the kink than a step of the finite differences.
Tensor example() {
  return tensor({{1.5F, -2.0F, 1e-4F, 0.25F}, {-0.75F, 3.0F, 0.5F, -1.0F}},
                {.device = Device::cpu});
}

Mesh cpu_mesh() { return all_meshes().back().to(Device::cpu); }

}  // namespace

TEST_CASE("check_op passes a right op whose kernel takes only f32, and a built-in one") {
  CHECK_NOTHROW(check_op(cpu_mesh(), define("right", Reduce::sum, 1), example()));
  CHECK_NOTHROW(check_op(cpu_mesh(), find_op("softmax"), example(), -1));
}

TEST_CASE("check_op catches a wrong rule, and names the layout") {
  if (world_size() == 1) return;
  CHECK_THROWS_WITH(check_op(cpu_mesh(), define("wrong_rule", Reduce::max, 1), example()),
                    Mentions("check::wrong_rule fails") && Mentions("with input = f32[2,4]:") &&
                        Mentions("forcing check::wrong_rule:"));
}

TEST_CASE("check_op catches a gradient that is off by one percent") {
  CHECK_THROWS_WITH(check_op(cpu_mesh(), define("wrong_gradient", Reduce::sum, 1.01), example()),
                    Mentions("against finite differences, the gradient of input"));
}
