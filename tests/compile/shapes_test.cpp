// Views inside chains, `cat`s of any pieces, and reductions with their gradients.
#include <limits>

#include "tests/compile/laws.h"

using namespace tessera;
using namespace tessera::test;

namespace {

using Unary = std::function<Tensor(const Tensor&)>;

// A chain with views of every kind in it.
TensorList random_views(int seed, const TensorList& in) {
  Arbitrary any(seed);
  Tensor x = in[0] * in[1] + in[2];
  TensorList kept;
  for (int step = 0; step < 6 && x.dim() > 0; ++step) {
    const int dim = any.integer(0, x.dim() - 1);
    const std::function<Tensor()> choices[] = {
        [&] { return transpose(x, 0, dim); },
        [&] { return flatten(x, dim); },
        [&] { return unsqueeze(x, dim); },
        [&] {
          return x.numel() % 2 == 0 ? reshape(x, {2, -1}) : squeeze(x);
        },
        [&] { return select(x, dim, -1); },
        [&] { return slice(x, dim, 0, std::nullopt, 2); },
        [&] { return x * sigmoid(x); },
        [&] {
          return stack({sin(x), cos(x)}, dim);
        },
        [&] {
          return cat({-x, exp(narrow(x, dim, 0, 1)), x}, dim);
        }};
    x = choices[any.integer(0, 8)]();
    if (any.one_in(2)) x = tanh(x);
    if (any.one_in(8)) kept.push_back(x);
  }
  kept.push_back(x + 1);
  return kept;
}

}  // namespace

TEST_CASE("random views give the eager values, layouts, strides and gradients") {
  const int seed = GENERATE(range(0, 200));
  CAPTURE(seed);
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const bool is_plain = any.one_in(3);
  TensorList inputs;
  for (const Shape& shape : {Shape{4, 2, 6}, Shape{6}, any.one_in(2) ? Shape{4, 1, 1} : Shape{}}) {
    const Layout layout = is_plain                          ? Layout()
                          : inputs.empty() || any.one_in(4) ? any.layout(mesh, shape, false)
                                                            : Layout::replicated(mesh);
    inputs.push_back(parameter(any, shape, layout, f64));
  }
  check_compiling_is_invisible([&](const TensorList& in) { return random_views(seed, in); }, inputs,
                               1e-9);
}

TEST_CASE("a view inside a chain does not end its group") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {5, 4, 6}, by_rows()), parameter(any, {6})};
  const Unary views[] = {[](const Tensor& x) { return transpose(x, 0, 2); },
                         [](const Tensor& x) { return flatten(x, 0, 1); },
                         [](const Tensor& x) {
                           return transpose(reshape(x, {5, 4, 2, 3}), 1, 2);
                         },
                         [](const Tensor& x) { return select(x, 1, 2); },
                         [](const Tensor& x) { return slice(x, 2, 1, std::nullopt, 2); }};
  for (const Unary& view : views) {
    const Function function = [&](const TensorList& in) -> TensorList {
      const Tensor shifted = in[0] + in[1];
      return {tanh(view(shifted * sigmoid(shifted)))};
    };
    CAPTURE(&view - views);
    check_one_group(function, inputs);
  }
  check_one_group(
      [](const TensorList& in) -> TensorList {
        return {stack({sin(in[0]), in[0] * in[1]}, 1)};
      },
      inputs);
}

TEST_CASE("a view that would have to copy an input stays where it is") {
  Arbitrary any(0);
  const CompileStats stats = check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList { return {tanh(flatten(in[0] + in[1]))}; },
      {parameter(any, {5, 6}), parameter(any, {6})});
  CHECK(stats.groups == 2);
}

TEST_CASE("a cat of 2,000 unequal pieces is a pass for each, and none to join them") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {5, 1}, by_rows()), parameter(any, {5, 2}, by_rows()),
                             parameter(any, {5, 3}, by_rows())};
  const Function function = [](const TensorList& in) -> TensorList {
    TensorList pieces;
    for (int i = 0; i < 2000; ++i) pieces.push_back(sin(in[i % 3] * ((i + 0.5) * 1e-3)));
    return {cat(pieces, 1)};
  };
  const CompileStats stats = check_compiling_is_invisible(function, inputs, 1e-3);
  CHECK(stats.groups == 2000);
  CHECK(stats.unfused == 0);
  const auto compiled = compile(function, {.strict = true});
  CHECK(passes_of([&] { compiled(inputs); }) == 2000);
}

TEST_CASE("a cat copies only the pieces that are needed elsewhere too") {
  Arbitrary any(0);
  const Tensor x = any.normal({64, 128}), y = any.normal({64, 64});
  const auto joined = compile([&] { return cat({x + 1, y * 3}, 1); });
  CHECK(extra_memory_of([&] { joined(); }) == 64 * 192 * 4);

  const Function mixed = [](const TensorList& in) -> TensorList {
    const Tensor held = in[0] + 1, twice = -in[0];
    return {cat({exp(in[0]), in[1], held, twice, zeros({0}), twice, in[0] > 0}, 1), held};
  };
  const TensorList inputs = {parameter(any, {5, 2}, by_rows()), parameter(any, {5, 3})};
  check_compiling_is_invisible(mixed, inputs);
}

TEST_CASE("reductions end a group also where gradients are wanted") {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Arbitrary any(0);
  const int dim = GENERATE(0, 1);
  const DType dtype = GENERATE(f32, bf16);
  // Small integers tie, and some are zero. Some ranks hold no row.
  const TensorList inputs = {place(any.small_integers({3, 6}, dtype), by_rows()).requires_grad_(),
                             any.small_integers({6}, dtype).requires_grad_()};
  std::vector<Unary> reductions = {[&](const Tensor& x) { return amax(x, dim); },
                                   [&](const Tensor& x) { return amin(x, dim, {.keepdim = true}); },
                                   [&](const Tensor& x) { return max(x); },
                                   [&](const Tensor& x) { return prod(x, dim); }};
  for (const double order : {0.0, 1.0, 2.0, 3.0, kInfinity, -kInfinity})
    reductions.emplace_back([=](const Tensor& x) { return vector_norm(x, order, dim); });
  for (const Unary& reduce : reductions) {
    CAPTURE(dim, dtype, &reduce - reductions.data());
    check_one_group(
        [&](const TensorList& in) -> TensorList {
          return {reduce(clamp(in[0] - in[1], {.min = -2, .max = 2}))};
        },
        inputs, dtype == f32 ? 1e-5 : 0.03);
  }
}

TEST_CASE("the gradient of a fused extreme finds it again, and norms do not overflow") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {40, 300}, by_rows()), parameter(any, {300})};
  check_one_group(
      [](const TensorList& in) -> TensorList {
        return {amax(tanh(in[0] * in[1] + in[0] / 3) * in[1] + 1, 1)};
      },
      inputs, 1e-4);
  check_one_group([](const TensorList& in) -> TensorList { return {vector_norm(in[0] * 1e30)}; },
                  inputs, 1e-4);
  // Here the gradient's program shares the square, which the forward one adds without rounding.
  check_one_group(
      [](const TensorList& in) -> TensorList { return {amax(in[0] * in[0] + atan(in[0]), 1)}; },
      inputs, 1e-4);
  const float nan = std::numeric_limits<float>::quiet_NaN();
  check_one_group([](const TensorList& in) -> TensorList { return {max(-in[0])}; },
                  {tensor({1.0f, nan, 3.0f}).requires_grad_()});
}
