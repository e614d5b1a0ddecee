// Recording keeps the meaning of captures, reads, writes, errors and histories.
#include <tessera/modes.h>

#include "tests/compile/laws.h"
#include "tests/support/files.h"

using namespace tessera;
using namespace tessera::test;

TEST_CASE("what a function captures is read on every call") {
  double scale = 0;
  Tensor x = tensor({1.0f, 2.0f});
  const auto scaled = compile([&] { return x * scale + x * 3; });
  for (const double next : {3.0, 4.0, 1.0, 0.0, 5.0, 3.0}) {
    scale = next;
    x = x + 1;
    CHECK_SAME(scaled(), x * (scale + 3));
  }
}

TEST_CASE("a read runs what has been recorded") {
  const auto function = compile([](const Tensor& x) {
    const Tensor y = x * 3;
    return sum(y).item<float>() > 0 ? y + 1 : y - 1;
  });
  CHECK_SAME(function(tensor({1.0f})), tensor({4.0f}));
  CHECK_SAME(function(tensor({-1.0f})), tensor({-4.0f}));
  CHECK(function.stats().interruptions == 1);
  CHECK_THAT(function.explain(), Mentions("a value was needed by item"));
}

TEST_CASE("writes keep their order, and views their bases") {
  const Tensor x = tensor({1.0f, 2.0f});
  const auto [before, base, view] = compile([&] {
    const Tensor early = x * 3 + 1;
    add_(x, 10);
    const Tensor late = x * 3 + 1;
    return std::tuple(early, late, narrow(late, 0, 1, 1));
  })();
  view.fill_(0);
  CHECK_SAME(before, tensor({4.0f, 7.0f}));
  CHECK_SAME(base, tensor({34.0f, 0.0f}));
}

TEST_CASE("a write inside the function reaches views and bases") {
  const Tensor x = tensor({1.0f, 2.0f});
  check_compiling_is_invisible(
      [](const TensorList& in) -> TensorList {
        const Tensor base = in[0] * 3, other = in[0] * 5;
        const Tensor view = narrow(base, 0, 1, 1);
        add_(base, 10);
        const Tensor late = -other;
        neg_(narrow(late, 0, 0, 1));
        // The result has another dtype than its destination.
        const Tensor narrower = in[0] + 1;
        add_(narrower, in[0].to(f64));
        return {base, view, other, late, narrower};
      },
      {x.requires_grad_()});
}

TEST_CASE("equal results have memory of their own") {
  const Tensor x = tensor({1.0f});
  const auto [a, b] = compile([&] { return std::pair(-x, -x); })();
  a.zero_();
  CHECK_SAME(b, tensor({-1.0f}));
}

TEST_CASE("repeated, dead and shape-only ops do not run") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {3, 3});
  const auto function = compile([&] {
    softmax(x, 0);
    const Tensor ones = ones_like(cumsum(x, 0));
    return matmul(x, x) * matmul(x, x) + ones;
  });
  CHECK(passes_of([&] { function(); }) == 1);
  CHECK(function.stats().removed == 3);
  CHECK_SAME(grad({sum(function())}, {x})[0], grad({sum(pow(matmul(x, x), 2))}, {x})[0], 1e-5);
}

TEST_CASE("a write to an input after the call leaves its gradient as eager ops would") {
  Arbitrary any(0);
  const Tensor w = parameter(any, {4});
  const Tensor x = any.normal({4});
  const auto function = [&] { return sum(tanh(x + w)); };
  const Tensor eager = function(), fused = compile(function)();
  x.fill_(7);
  CHECK_SAME(grad({fused}, {w})[0], grad({eager}, {w})[0], 1e-6);
}

TEST_CASE("outputs of one group may have backward passes of their own") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {4});
  const auto [a, b] = compile([&] {
    const Tensor shared = x + 1;
    return std::pair(sin(shared), cos(shared));
  })();
  sum(a).backward();
  sum(b).backward();
  CHECK_SAME(x.grad(), cos(x + 1) - sin(x + 1), 1e-6);
  CHECK_THROWS_WITH(sum(a).backward(), Mentions("freed by an earlier backward pass"));
}

TEST_CASE("a function may run its backward pass, and call other compiled ones") {
  Arbitrary any(0);
  const Tensor x = parameter(any, {4});
  const auto inner = compile([](const Tensor& y) { return y * y; });
  const auto outer = compile([&] {
    sum(inner(x + 1)).backward();
    return x.grad() * 3;
  });
  const Tensor got = outer();
  CHECK_SAME(got, (x + 1) * 6, 1e-6);
  CHECK(outer.stats().groups == 2);
}

TEST_CASE("a mistake is thrown where it is made, and earlier results survive it") {
  const Tensor x = tensor({1.0f, 2.0f});
  Tensor kept;
  const auto function = compile([&] {
    kept = x * 3;
    return kept + zeros({3});
  });
  CHECK_THROWS_WITH(function(), Mentions("add: ") && Mentions("recording_test.cpp"));
  CHECK_SAME(kept, tensor({3.0f, 6.0f}));
}

TEST_CASE("a tensor whose op failed refuses to be used") {
  struct Failing : Mode {
    Tensors on_op(Call& /*call*/) override { fail("out of luck"); }
  } failing;
  const Tensor x = tensor({1.0f});
  Tensor kept;
  {
    const ModeScope scope(failing, Infrastructure::nan);
    CHECK_THROWS_WITH(compile([&] { kept = -x + 1; })(), Mentions("fused(neg, add): out of luck"));
  }
  CHECK_THROWS_WITH(kept + 1, Mentions("the compiled function that made it failed"));
}

TEST_CASE("explain names groups and obstacles, and strict mode refuses them") {
  const Tensor x = ones({2, 2});
  const auto body = [&] { return relu(softmax(x, 0) + 1); };
  const auto function = compile(body);
  function();
  CHECK_THAT(function.explain(), Mentions("group fused(add, relu)") && Mentions("f32[*,*]") &&
                                     Mentions("it has a kernel of its own"));
  CHECK_THROWS_WITH(compile(body, {.strict = true})(), Mentions("`softmax` was left out"));
  CHECK_THROWS_WITH(compile([&] { x.zero_(); }, {.strict = true})(),
                    Mentions("writes to a tensor"));
  CHECK(passes_of([&] { compile(body, {.fuse = false})(); }) == 3);
}

TEST_CASE("a strict function is strict inside another, and only about its own ops") {
  const Tensor x = ones({2, 2});
  const auto inside = [&](const std::function<Tensor(const Tensor&)>& inner) {
    const auto outer = compile([&] {
      const Tensor result = compile(inner, {.strict = true})(softmax(x, 0));
      return sum(cumsum(result, 0)).item<float>();
    });
    return outer();
  };
  CHECK(inside([](const Tensor& y) { return y * 4 + 1; }) == 18);
  CHECK_THROWS_WITH(inside([](const Tensor& y) { return cumsum(y, 1); }),
                    Mentions("`cumsum` was left out"));
  CHECK_THROWS_WITH(inside([](const Tensor& y) { return y * sum(y).item<float>(); }),
                    Mentions("a value was needed"));
}

TEST_CASE("a compiled function sees the modes that it would see eagerly") {
  Mode below;
  compile([&] {
    CHECK(mode_stack().empty());
    CHECK(current_mode() == nullptr);
  })();
  const ModeScope scope(below, Infrastructure::ops);
  compile([&] {
    CHECK(mode_stack() == std::vector{&below});
    const PopMode popped;
    CHECK(&popped.mode() == &below);
    CHECK(mode_stack().empty());
    CHECK((ones({1}) + 1).item<float>() == 2);
  })();
}

TEST_CASE("the profiler names groups after their ops") {
  const Scratch scratch;
  const Tensor x = ones({2, 2});
  Profiler profiler;
  {
    const ModeScope scope(profiler, Infrastructure::profile);
    compile([&] { return relu(matmul(x * 3 + 1, x)); })();
  }
  profiler.write(scratch.path("trace.json"));
  if (rank() != 0) return;
  CHECK_THAT(scratch.read("trace.json"), Mentions(R"j("name":"fused(mul, add)")j") &&
                                             Mentions(R"j("name":"fused(matmul, relu)")j"));
}
