// Laws that hold for any compiled function, tried on random ones.
#include <tessera/gradients.h>

#include "tests/compile/programs.h"

using namespace tessera;
using namespace tessera::test;

namespace {

TensorList arbitrary_parameters(Arbitrary& any, const std::vector<Shape>& shapes, bool is_plain) {
  const Mesh mesh = any.mesh();
  TensorList inputs;
  for (const Shape& shape : shapes) {
    const Layout layout = is_plain        ? Layout()
                          : any.one_in(3) ? Layout::replicated(mesh)
                                          : any.layout(mesh, shape, false);
    inputs.push_back(parameter(any, shape, layout, f64));
  }
  return inputs;
}

// Up to 64 rows make a product that is not cut into blocks.
TensorList network_inputs(int seed) {
  Arbitrary any(seed);
  const Shape rows[] = {{0, 4}, {1, 4}, {5, 4}, {2, 3, 4}, {270, 4}, {3, 90, 4}};
  const Shape& chosen = rows[any.integer(0, 5)];
  return arbitrary_parameters(any, {chosen, {4, 4}, {4, 4}, {4}}, any.one_in(4));
}

TensorList with_history(const TensorList& results) {
  TensorList roots;
  for (const Tensor& result : results) {
    if (result.requires_grad()) roots.push_back(result);
  }
  return roots;
}

// The gradients that several backward passes over one call give, with hooks that change some.
TensorList gradients_of_eventful_life(int seed, const Function& function) {
  const TensorList inputs = network_inputs(seed);
  const TensorList roots = with_history(function(inputs));
  if (roots.empty()) return {};
  Arbitrary any(seed);
  TensorList seeds;
  for (const Tensor& root : roots) {
    seeds.push_back(any.normal(root.shape(), f64));
    if (any.one_in(2)) register_hook(root, [](const Tensor& gradient) { return tanh(gradient); });
  }
  const Tensor& asked = inputs[any.integer(0, 3)];
  TensorList seen = grad({roots[0]}, {asked, roots.back()}, {seeds[0]}, {.retain_graph = true});
  backward(roots, seeds, {.retain_graph = true});
  for (const Tensor& input : inputs) {
    register_post_accumulate_grad_hook(input,
                                       [](const Tensor& updated) { updated.detach().zero_(); });
  }
  backward(roots, seeds);
  for (const Tensor& input : inputs) seen.push_back(input.grad());
  return seen;
}

// What all ranks together receive in a call and its backward pass.
std::int64_t bytes_moved_by(const Function& function, const TensorList& inputs) {
  const CommStats own = traffic_of([&] {
    const TensorList roots = with_history(function(inputs));
    TensorList seeds;
    for (const Tensor& root : roots)
      seeds.push_back(ones(root.shape(), root.layout().resolved(), {.dtype = f64}));
    if (!roots.empty()) grad(roots, inputs, seeds);
  });
  return sum(from_local(tensor({own.bytes_received}), by_rows())).item<std::int64_t>();
}

}  // namespace

TEST_CASE("random graphs give the eager values, layouts, strides and gradients") {
  const int seed = GENERATE(range(0, 250));
  CAPTURE(seed);
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const std::int64_t rows = any.integer(1, 4), columns = 4 * any.integer(1, 2);
  const bool is_plain = any.one_in(3);
  TensorList inputs;
  for (const Shape& shape :
       {Shape{columns}, Shape{rows, 1}, Shape{rows, columns}, Shape{rows, columns}})
    inputs.push_back(
        parameter(any, shape, is_plain ? Layout() : any.layout(mesh, shape, false), f64));
  check_compiling_is_invisible([&](const TensorList& in) { return random_graph(seed, in); }, inputs,
                               1e-9);
}

TEST_CASE("random networks give the eager values, layouts, strides and gradients") {
  const int seed = GENERATE(range(0, 150));
  CAPTURE(seed);
  check_compiling_is_invisible([&](const TensorList& in) { return random_network(seed, in); },
                               network_inputs(seed), 1e-7);
}

TEST_CASE("hooks, retained graphs and updates during the backward pass work as they do eagerly") {
  const int seed = GENERATE(range(1000, 1150));
  CAPTURE(seed);
  const Function function = [&](const TensorList& in) { return random_network(seed, in); };
  const TensorList want = gradients_of_eventful_life(seed, function);
  const TensorList got = gradients_of_eventful_life(seed, compile(function));
  REQUIRE(got.size() == want.size());
  for (std::size_t i = 0; i < want.size(); ++i) {
    CAPTURE(i);
    REQUIRE(got[i].defined() == want[i].defined());
    if (want[i].defined()) CHECK_SAME(got[i], want[i], 1e-7);
  }
}

TEST_CASE("a compiled function and its backward pass move no more than eager ops") {
  if (world_size() == 1) return;
  // The later ones have dead ops that resolve sums, views of pending sums, gradients in several
  // layouts, and ops that split what has been gathered for them.
  const int seed = GENERATE(range(0, 61), 75, 178, 193, 211, 244, 262, 330, 363, 579, 728);
  const bool has_products = GENERATE(false, true);
  CAPTURE(seed, has_products);
  Arbitrary any(seed);
  const TensorList inputs =
      has_products ? arbitrary_parameters(any, {{128, 64}, {64, 64}, {64, 64}, {64}}, false)
                   : arbitrary_parameters(any, {{128}, {64, 1}, {64, 128}, {64, 128}}, false);
  const Function function = [&](const TensorList& in) {
    return has_products ? random_network(seed, in) : random_graph(seed, in);
  };
  const auto compiled = compile(function);
  const std::int64_t got = bytes_moved_by(compiled, inputs);
  const std::int64_t want = bytes_moved_by(function, inputs);
  INFO(compiled.explain());
  CHECK(got <= want);
}
