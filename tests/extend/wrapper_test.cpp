#include <tessera/extend.h>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

// `values * factor`, which is never multiplied out for the ops that it knows.
struct Scaled : Wrapper {
  Scaled(Tensor values, double factor) : values(std::move(values)), factor(factor) {}

  Outer outer() const override {
    return {values.shape(), values.dtype(), values.layout(), strides_of(values)};
  }
  std::vector<Tensor> flatten() const override { return {values}; }
  std::shared_ptr<Wrapper> unflatten(std::vector<Tensor> inner) const override {
    return std::make_shared<Scaled>(inner[0], factor);
  }
  Tensor materialize() const override { return values * factor; }

  Tensors on_op(Call& call) const override {
    const std::string_view name = call.op.name();
    if (name != "narrow" && name != "neg" && name != "redistribute") return Wrapper::on_op(call);
    const Tensor self = std::exchange(call.operands[0], values);
    const bool is_in_place = !call.out.empty();
    if (is_in_place) call.out = {values};
    const Tensor result = dispatch(call)[0];
    return {is_in_place ? self : wrap(unflatten({result}))};
  }

  Tensor values;
  double factor;
};

// Runs every op on the inner tensors, and wraps whatever comes back.
struct Sticky : Scaled {
  explicit Sticky(Tensor values) : Scaled(std::move(values), 1) {}

  static Tensor around(const Tensor& values) { return wrap(std::make_shared<Sticky>(values)); }
  static void take_off(Tensor& tensor) {
    if (const Sticky* sticky = wrapper_of<Sticky>(tensor)) tensor = Tensor(sticky->values);
  }

  Tensors on_op(Call& call) const override {
    for (Tensor& operand : call.operands) take_off(operand);
    for (Tensor& target : call.out) take_off(target);
    if (!writes) call.out.clear();
    Tensors results = dispatch(call);
    for (Tensor& result : results) result = around(result);
    return results;
  }

  bool writes = true;
};

Tensor sharded() {
  return distribute(tensor({{1.0F, 2.0F}, {3.0F, 4.0F}}), {line_mesh(), {Shard(0)}});
}

Tensor scaled(const Tensor& values) { return wrap(std::make_shared<Scaled>(values, 10)); }

}  // namespace

TEST_CASE("a wrapper stands as a tensor, with gradients to its inner ones") {
  const Tensor values = sharded().requires_grad_();
  const Tensor x = scaled(values);
  CHECK(wrapper_of<Scaled>(-x)->factor == 10);
  CHECK(wrapper_of(exp(x)) == nullptr);
  CHECK(wrapper_of<Scaled>(redistribute(x, {line_mesh(), {Shard(1)}}))
            ->values.layout()
            .placements()[0] == Shard(1));
  CHECK_SAME(-x + 1, tensor({{-9.0F, -19.0F}, {-29.0F, -39.0F}}));
  CHECK(x.requires_grad());
  CHECK_FALSE(x.detach().requires_grad());
  sum(-x).backward();
  CHECK_SAME(values.grad(), full({2, 2}, -10.0));
  CHECK_THROWS_WITH(to_local(x), Mentions("wrapper"));
}

TEST_CASE("a write through a wrapper reaches it or is refused") {
  const Tensor x = scaled(sharded());
  const Tensor row = narrow(x, 0, 1, 1);
  neg_(row);
  CHECK(version_of(x) == 1);
  CHECK_THROWS_WITH(add_(x, 1), Mentions("does not handle writes"));
  CHECK_THROWS_WITH(transpose(x, 0, 1).fill_(0), Mentions("is a copy"));
  CHECK_SAME(x, tensor({{10.0F, 20.0F}, {-30.0F, -40.0F}}));
}

TEST_CASE("a wrapper that wraps all its answers is written to once, and can be a loss") {
  const Tensor values = sharded();
  const Tensor x = Sticky::around(values);
  add_(x, 1);
  CHECK(version_of(x) == 1);
  const Tensor plain = sharded();
  CHECK(wrapper_of(mul(x, 2, {.out = plain})) == nullptr);
  CHECK_SAME(plain, (sharded() + 1) * 2);

  wrapper_of<Sticky>(x)->writes = false;
  CHECK_THROWS_WITH(x.fill_(0), Mentions("must answer `copy` by writing"));
  CHECK_SAME(plain.copy_(x), sharded() + 1);

  const Tensor leaf = sharded().requires_grad_();
  sum(Sticky::around(leaf) * 3).backward();
  CHECK_SAME(leaf.grad(), full({2, 2}, 3.0));
}

TEST_CASE("mapping over inner tensors keeps the outer shape and strides") {
  const Tensor x = scaled(sharded());
  CHECK_SAME(map_inner(x, [](const Tensor& inner) { return inner + 1; }),
             tensor({{20.0F, 30.0F}, {40.0F, 50.0F}}));
  CHECK_THROWS_WITH(map_inner(x, [](const Tensor& inner) { return sum(inner, 0); }),
                    Mentions("outer shape [2,2]"));
  CHECK_THROWS_WITH(map_inner(x, [](const Tensor& inner) { return transpose(inner, 0, 1); }),
                    Mentions("with [1,2]"));
}
