// What a compiled function sends.
#include <tessera/modes.h>

#include "tests/compile/laws.h"

using namespace tessera;
using namespace tessera::test;

namespace {

struct Both {
  CommStats eager;
  CommStats compiled;
};

Both traffic_both_ways(const Function& function, const TensorList& inputs) {
  check_compiling_is_invisible(function, inputs, 1e-4);
  return {traffic_of([&] { function(inputs); }), traffic_of([&] { compile(function)(inputs); })};
}

}  // namespace

TEST_CASE("whole-graph placement moves less than half the bytes of eager ops") {
  if (world_size() == 1) return;
  Arbitrary any(0);
  const Mesh mesh = line_mesh();
  // Op by op, the first tensor decides, and each of the others is moved to it.
  TensorList inputs = {parameter(any, {240, 240}, {mesh, {Shard(0)}})};
  for (int i = 0; i < 6; ++i) inputs.push_back(parameter(any, {240, 240}, {mesh, {Shard(1)}}));
  const Both both = traffic_both_ways(
      [](const TensorList& in) -> TensorList {
        Tensor x = in[0];
        for (std::size_t i = 1; i < in.size(); ++i) x = tanh(x + in[i]);
        return {x};
      },
      inputs);
  CHECK(2 * both.compiled.bytes_received < both.eager.bytes_received);
}

TEST_CASE("placement counts the backward pass too") {
  if (world_size() == 1) return;
  Arbitrary any(0);
  // Moving the first tensor there and back beats moving three others, until its gradient follows.
  TensorList inputs = {place(any.normal({240, 240}), by_rows())};
  for (int i = 0; i < 3; ++i)
    inputs.push_back(place(any.normal({240, 240}), {line_mesh(), {Shard(1)}}));
  const Function function = [](const TensorList& in) -> TensorList {
    return {tanh(tanh(tanh(in[0] + in[1]) + in[2]) + in[3])};
  };
  const auto bytes_of = [&](const Function& which) {
    return traffic_of([&] {
             const Tensor y = which(inputs)[0];
             if (y.requires_grad()) y.backward(ones_like(y));
           })
        .bytes_received;
  };
  CHECK(bytes_of(compile(function)) < bytes_of(function));
  inputs[0].requires_grad_();
  CHECK(bytes_of(compile(function)) <= bytes_of(function));
}

TEST_CASE("the gradient of a group does not move its inputs again") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {240, 240}, by_rows());
  const Tensor shift = place(any.normal({240, 240}), {line_mesh(), {Shard(1)}});
  const Tensor y = compile([&] { return tanh(x + shift); })();
  CHECK(traffic_of([&] { y.backward(ones_like(y)); }).collectives == 0);
}

TEST_CASE("small calls of redistribute share a collective with other moves") {
  if (world_size() == 1) return;
  Arbitrary any(0);
  const Layout whole = Layout::replicated(line_mesh());
  const Function function = [&](const TensorList& in) -> TensorList {
    const Tensor gathered = redistribute(in[0] * 3, whole);
    const Tensor turned = redistribute(in[1], {line_mesh(), {Shard(1)}});
    return {gathered, tanh(gathered), turned + 1, redistribute(sum(in[1], 0), whole),
            vector_norm(in[0]) + vector_norm(in[1])};
  };
  const TensorList inputs = {parameter(any, {5, 4}, by_rows()), parameter(any, {6, 5}, by_rows())};
  const Both both = traffic_both_ways(function, inputs);
  CHECK(both.eager.collectives == 4);
  CHECK(both.compiled.collectives == 1);
  CHECK(check_compiling_is_invisible(function, inputs).interruptions == 0);
}

TEST_CASE("a value moves once however many ops need it") {
  if (world_size() == 1) return;
  Arbitrary any(0);
  const Mesh mesh = line_mesh();
  const Layout rows = {mesh, {Shard(0)}};
  const Both both = traffic_both_ways(
      [](const TensorList& in) -> TensorList {
        return {in[0] * in[2], in[1] + in[2]};
      },
      {parameter(any, {12, 12}, rows), parameter(any, {12, 12}, rows),
       parameter(any, {12, 12}, {mesh, {Shard(1)}})});
  CHECK(both.eager.collectives == 2);
  CHECK(both.compiled.collectives == 1);
  CHECK(2 * both.compiled.bytes_received == both.eager.bytes_received);
}

TEST_CASE("independent small collectives become one") {
  if (world_size() == 1) return;
  Arbitrary any(0);
  TensorList inputs;
  for (int i = 0; i < 5; ++i) inputs.push_back(parameter(any, {12}, {line_mesh(), {Shard(0)}}));
  const Function function = [](const TensorList& in) {
    TensorList lengths;
    for (const Tensor& x : in) lengths.push_back(sqrt(sum(x * x)));
    return lengths;
  };
  const Both both = traffic_both_ways(function, inputs);
  CHECK(both.eager.collectives == 5);
  CHECK(both.compiled.collectives == 1);
}

TEST_CASE("a tensor-parallel layer sends no more than it does eagerly") {
  Arbitrary any(0);
  const Mesh mesh = line_mesh();
  const Both both = traffic_both_ways(
      [](const TensorList& in) -> TensorList {
        const Tensor pending = linear(gelu(linear(in[0], in[1]) * 3), in[2]);
        return {layer_norm(pending, {8}) + tanh(pending + in[0])};
      },
      {parameter(any, {6, 8}, Layout::replicated(mesh), f64),
       parameter(any, {12, 8}, {mesh, {Shard(0)}}, f64),
       parameter(any, {8, 12}, {mesh, {Shard(1)}}, f64)});
  CHECK(both.compiled.collectives <= both.eager.collectives);
  CHECK(both.compiled.bytes_received <= both.eager.bytes_received);
}

TEST_CASE("ranks may keep different numbers of their own tensors") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {4, 4}, {line_mesh(), {Shard(0)}}, f64);
  const Tensor own = parameter(any, {3});
  const auto function = [&] {
    TensorList results = {tanh(matmul(x, x)) * tanh(matmul(x, x))};
    for (int i = 0; i < rank(); ++i) results.push_back(own * i);
    return results;
  };
  CHECK_SAME(compile(function)()[0], function()[0], 1e-9);
}

TEST_CASE("a mode that begins inside a compiled function hears of its collectives") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {4, 4}, {line_mesh(), {Shard(0)}});
  const auto counted = [&] {
    CommCounter counter;
    const ModeScope scope(counter);
    const Tensor product = matmul(x, x);
    return counter.total().collectives;
  };
  CHECK(compile(counted)() == counted());

  const auto lowered = compile([&] {
    Autocast autocast(bf16);
    const ModeScope scope(autocast);
    return tanh(matmul(x, x)) + 1;
  });
  lowered();
  CHECK(lowered.stats().interruptions == 0);
}

TEST_CASE("a write to parts of unequal shapes interrupts all ranks alike") {
  Arbitrary any(0);
  // Transposed, a part is still row-major only if it has one row.
  const Tensor x = place(any.normal({world_size() + 1, 3}, f64), by_rows());
  const Tensor part = transpose(to_local(x), 0, 1);
  const auto function = [&] {
    const Tensor first = sqrt(sum(x * x));
    (part * 2).copy_(part);
    return first + exp(sum(x));
  };
  CHECK_SAME(compile(function)(), function(), 1e-9);
}
