// What fuses, and that fusing changes nothing but rounding.
#include <limits>

#include "tests/compile/laws.h"

using namespace tessera;
using namespace tessera::test;

namespace {

// `order` tells which chunk is the input, forget, cell and output gate.
TensorList lstm_gates(const Tensor& gates, const Tensor& cell, const std::array<int, 4>& order) {
  const TensorList chunks = chunk(gates, 4, -1);
  TensorList active(4);
  for (const int gate : order)
    active[gate] = gate == 2 ? tanh(chunks[order[gate]]) : sigmoid(chunks[order[gate]]);
  const Tensor next = active[1] * cell + active[0] * active[2];
  return {active[3] * tanh(next), next};
}

}  // namespace

TEST_CASE("the gates of LSTM cells are one group in any order") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {5, 12}, by_rows()),
                             parameter(any, {5, 12}, by_rows()),
                             parameter(any, {5, 3}, by_rows()),
                             parameter(any, {12}),
                             parameter(any, {12}),
                             parameter(any, {12}),
                             parameter(any, {12})};
  std::array<int, 4> order = {0, 1, 2, 3};
  do {
    check_one_group([&](const TensorList& in) { return lstm_gates(in[0] + in[1], in[2], order); },
                    inputs);
    check_one_group(
        [&](const TensorList& in) {
          return lstm_gates(in[3] * in[0] * in[1] + in[4] * in[0] + in[5] * in[1] + in[6], in[2],
                            order);
        },
        inputs, 1e-4);
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_CASE("the gradient of an LSTM cell is one pass, and keeps nothing but the inputs") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {64, 256}), h = parameter(any, {64, 256}),
               cell = parameter(any, {64, 64});
  const auto step = compile([&] { return lstm_gates(x + h, cell, {0, 1, 2, 3}); });
  TensorList results;
  CHECK(extra_memory_of([&] { results = step(); }) == 2 * cell.numel() * 4);
  const TensorList seeds = {ones_like(cell), ones_like(cell)};
  CHECK(passes_of([&] { backward(results, seeds); }) == 1);
  CHECK_FALSE(shares_memory(x.grad(), h.grad()));
}

TEST_CASE("a group may have several outputs, or end in a cat or a reduction") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {5, 6}, by_rows()), parameter(any, {6})};
  check_one_group(
      [](const TensorList& in) -> TensorList {
        const Tensor shared = in[0] + in[1];
        return {sin(shared), cos(shared), shared > 0, shared};
      },
      inputs);
  check_one_group(
      [](const TensorList& in) -> TensorList {
        const TensorList halves = chunk(in[0] * in[1], 2, 1);
        return {cat({-halves[1], halves[0]}, 1)};
      },
      inputs);
  check_one_group([](const TensorList& in) -> TensorList { return {mean(pow(in[0] - in[1], 2))}; },
                  inputs);
  check_one_group([](const TensorList& in) -> TensorList { return {sum(in[0] * in[1], 0)}; },
                  inputs);
  check_one_group(
      [](const TensorList& in) -> TensorList { return {sum(in[0] > in[1], 1, {.keepdim = true})}; },
      inputs);
  check_one_group(
      [](const TensorList& in) -> TensorList {
        const NoGrad no_grad;
        return {amax(abs(in[0]), 0)};
      },
      inputs);
}

TEST_CASE("empty and 0-d tensors, and channels last, fuse like any other") {
  Arbitrary any(0);
  const Function chain = [](const TensorList& in) -> TensorList {
    return {tanh(in[0] * in[1] + 3)};
  };
  check_one_group(chain, {parameter(any, {0, 3}, by_rows()), parameter(any, {3})});
  check_one_group(chain, {parameter(any, {}), parameter(any, {})});
  check_one_group(chain,
                  {permute(parameter(any, {2, 4, 5, 3}), {0, 3, 1, 2}), parameter(any, {3, 1, 1})});
  check_one_group(
      [](const TensorList& /*none*/) -> TensorList { return {exp(full({}, 0.3) * 3) - 4}; }, {});
}

TEST_CASE("NaN passes through fused minimum, maximum and clamp") {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Tensor x = tensor({nan, 1.0f, 5.0f}), y = tensor({0.0f, nan, 3.0f});
  const Tensor got =
      compile([&] { return clamp(maximum(minimum(x, y), -1.5), {.min = -3, .max = 2.5}); },
              {.strict = true})();
  CHECK_SAME(got, tensor({nan, nan, 2.5f}));
}

TEST_CASE("integers wrap and bools stay bools between fused ops") {
  const Tensor x = tensor({100, -100, 3, 0}).to(i8);
  check_one_group(
      [](const TensorList& in) -> TensorList {
        const Tensor both = (in[0] > 0) + (in[0] > 50);
        return {div(in[0] * 3, 7, {.rounding_mode = "floor"}) + both * 5,
                (in[0] + in[0]).to(f32) / 4 + both};
      },
      {x}, 0);
}

TEST_CASE("16-bit chains compute in f32, but casts are kept") {
  const Tensor big = tensor({256.0f}).to(bf16);
  CHECK((big + 1 - big).item<float>() == 0);
  CHECK(compile([&] { return big + 1 - big; })().item<float>() == 1);
  CHECK(compile([] { return (full({1}, 256.0) + 1).to(bf16).to(f32); })().item<float>() == 256);
}

TEST_CASE("random numbers are the eager ones, however often they are read") {
  Arbitrary any(0);
  const CompileStats stats = check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList {
        manual_seed(3);
        const Tensor noise = rand_like(in[0]);
        const Tensor row = randn({6});
        return {dropout(in[0] * noise + noise * row), chunk(rand_like(in[0]), 2, 1)[1] + 1};
      },
      {parameter(any, {5, 6}, by_rows())});
  CHECK(stats.interruptions == 0);
}

TEST_CASE("a long chain is cut into groups") {
  Arbitrary any(0);
  const TensorList inputs = {parameter(any, {2, 3})};
  const CompileStats stats = check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList {
        Tensor x = in[0];
        for (int i = 0; i < 600; ++i) x = sin(x);
        return {x};
      },
      inputs, 1e-4);
  CHECK(stats.groups == 3);
}

TEST_CASE("a depthwise convolution leads the group after it") {
  Arbitrary any(0);
  const CompileStats stats = check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList {
        return {relu(conv2d(tanh(in[0] * 3), in[1], {}, {.groups = 4}) + in[2])};
      },
      {parameter(any, {3, 4, 6, 6}, by_rows()), parameter(any, {4, 1, 3, 3}),
       parameter(any, {4, 1, 1})},
      1e-4);
  CHECK(stats.groups == 2);
  CHECK(stats.unfused == 0);
}

TEST_CASE("inference batch_norm joins the ops around it") {
  Arbitrary any(0);
  const DType dtype = GENERATE(f32, f64);
  const CompileStats stats = check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList {
        return {relu(batch_norm(in[0] * 3, in[1], in[2], in[3], in[4]) + in[0])};
      },
      {parameter(any, {3, 4, 5}, by_rows(), dtype), any.normal({4}, dtype),
       exp(any.normal({4}, dtype)), parameter(any, {4}, {}, dtype), parameter(any, {4}, {}, dtype)},
      1e-4);
  // One for the channels' scales, and one for all else.
  CHECK(stats.groups == 2);
  CHECK(stats.unfused == 0);
}

TEST_CASE("writes to values that have no views fuse too") {
  Arbitrary any(0);
  check_one_group(
      [](const TensorList& in) -> TensorList {
        const Tensor y = in[0] * 3;
        const Tensor before = y + 1;
        add_(y, in[1]);
        mul_(tanh_(y), 0.3);
        return {y, before * zeros_like(y).fill_(2)};
      },
      {parameter(any, {5, 6}, by_rows()), parameter(any, {6})});
}

TEST_CASE("new batch sizes and scalars build no programs") {
  Arbitrary any(0);
  const Tensor bias = parameter(any, {8});
  const auto step = compile([&](const Tensor& x, double scale) {
    const TensorList halves = chunk(x * scale + bias, 2, 1);
    return erf(halves[0]) * halves[1];
  });
  std::int64_t forward = 0, both = 0;
  for (int batch = 1; batch <= 100; ++batch) {
    const Tensor x = parameter(any, {batch, 8});
    const std::int64_t before = fused_programs_built();
    const Tensor y = step(x, batch + 0.25);
    forward += fused_programs_built() - before;
    y.backward(ones_like(y));
    both += fused_programs_built() - before;
  }
  CHECK(forward == 1);
  CHECK(both == 2);
}

TEST_CASE("the gradient of an f32 tensor is summed in f32, though it arrives in f16") {
  const Tensor x = ones({1000}, {.dtype = f16});
  const Tensor bias = zeros({1}).requires_grad_(), shift = zeros({}).requires_grad_();
  const auto [cast, promoted] =
      compile([&] { return std::pair((x + bias).to(f16), x * 2 + shift); })();
  backward({cast, promoted}, {x * 100, x * 100});
  CHECK(bias.grad().item<float>() == 100'000);
  CHECK(shift.grad().item<float>() == 100'000);
}
