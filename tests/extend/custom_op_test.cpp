#include <tessera/extend.h>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

void same_as_input(const Arguments& /*args*/, Rule& rule) {
  rule.output(rule.inputs[0]->shape, rule.inputs[0]->dtype);
}

void any_split(const Arguments& /*args*/, Rule& rule) { rule.broadcast_factors(); }

// Adds each element's global position, `times` over.
void add_position(const Arguments& args, LocalCall& call) {
  const Array input = contiguous(call.input("input"));
  for (std::int64_t i = 0; i < input.numel(); ++i) {
    call.output().data<float>()[i] =
        input.data<float>()[i] + float(args.integer("times") * (call.box("input").start[0] + i));
  }
}

// The sum of all elements, in each of them.
void spread_total(const Arguments& /*args*/, LocalCall& call) {
  const Array own({1}, f32, Device::cpu);
  reduce_into(own, call.input("input"), Reduce::sum);
  copy(call.output(), call.merge(own, [](const Array& merged, const Array& parts) {
    reduce_into(merged.unsqueeze(0), parts, Reduce::sum);
  }));
}

Tensor sharded() {
  return distribute(tensor({1.0F, 2.0F, 3.0F}), {line_mesh().to(Device::cpu), {Shard(0)}});
}

Tensor expected(std::initializer_list<float> values) {
  return tensor(values, {.device = Device::cpu});
}

}  // namespace

TEST_CASE("a custom op is sharded by its rule, or runs replicated, with defaults and a gradient") {
  const Op& split = define_op({.schema = "test::split(Tensor input, int times=10) -> Tensor",
                               .shapes = same_as_input,
                               .sharding = any_split,
                               .cpu = add_position,
                               .gradient = [](const Arguments& /*args*/, Backward& node) {
                                 node.set("input", node.grad());
                               }});
  const Op& whole = define_op({.schema = "test::whole(Tensor input, int times) -> Tensor",
                               .shapes = same_as_input,
                               .cpu = add_position});
  const Tensor x = sharded().requires_grad_();
  CHECK(traffic_of([&] { sum(split(x)).backward(); }).collectives == 0);
  CHECK_SAME(split(x), expected({1, 12, 23}));
  CHECK_SAME(x.grad(), expected({1, 1, 1}));
  CHECK_SAME(whole(x, 1), expected({1, 3, 5}));
  CHECK(whole(x, 1).layout().is_replicated());
  CHECK_THROWS_WITH(whole(x), Mentions("'times' is missing"));
  CHECK_THROWS_WITH(whole(x, 0.5), Mentions("'times' has the wrong type"));
}

TEST_CASE("a custom kernel merges summaries") {
  const Op& op = define_op({.schema = "test::total(Tensor input) -> Tensor",
                            .shapes = same_as_input,
                            .sharding =
                                [](const Arguments& /*args*/, Rule& rule) {
                                  rule.factors("n->n");
                                  rule['n'].summarizes(sizeof(float));
                                },
                            .cpu = spread_total});
  const Tensor x = ones({10000}, sharded().layout());
  Tensor y;
  CHECK(traffic_of([&] { y = op(x); }).bytes_received == 4 * (world_size() - 1));
  CHECK_SAME(y, x * 10000);
}

TEST_CASE("a custom op that writes keeps its argument's placements, and a custom view aliases") {
  const Op& write = define_op({.schema = "test::add_(Tensor(a!) input, int times=1) -> Tensor(a!)",
                               .shapes = same_as_input,
                               .cpu = add_position});
  const Op& view = define_op({.schema = "test::alias(Tensor(a) input) -> Tensor(a)",
                              .shapes = same_as_input,
                              .sharding = any_split,
                              .view = [](const Arguments& /*args*/, const ViewCall& call) {
                                return std::optional(call.input);
                              }});
  const Tensor x = sharded();
  CHECK(write(view(x)).layout() == sharded().layout());
  CHECK(version_of(x) == 1);
  CHECK_SAME(x, expected({1, 3, 5}));
}

TEST_CASE("mistakes in a custom op say where and why") {
  const auto define = [](const std::string& schema) {
    define_op({.schema = schema, .shapes = same_as_input});
  };
  CHECK_THROWS_WITH(define("test::a(Tensr x) -> Tensor"),
                    Mentions("did you mean 'Tensor'?") && Mentions("custom_op_test.cpp"));
  CHECK_THROWS_WITH(define("a(Tensor x) -> Tensor"), Mentions("needs a namespace"));
  CHECK_THROWS_WITH(define("test::a(Tensor x, int x) -> Tensor"), Mentions("has this name"));
  CHECK_THROWS_WITH(define("test::a(Tensor x, int n=0.5) -> Tensor"),
                    Mentions("does not suit 'n'"));
  CHECK_THROWS_WITH(define("test::a(Tensor x) -> Tensor(a)"),
                    Mentions("no parameter is marked (a)"));
  CHECK_THROWS_WITH(define("test::a(Tensor(a!) x) -> Tensor"),
                    Mentions("needs a result Tensor(a!)"));
  CHECK_THROWS_WITH(define("test::a(Tensor(a!)? x) -> Tensor(a!)"), Mentions("'x' may be null"));
  CHECK_THROWS_WITH(define("test::a(Tensor x) -> Saved"), Mentions("at least one Tensor"));
  define("test::placeholder(Tensor x) -> Tensor");
  CHECK_THROWS_WITH(define("test::placeholder(Tensor x) -> Tensor"), Mentions("and again at"));
  CHECK_THROWS_WITH(find_op("test::placeholder")(sharded()), Mentions("no cpu kernel"));

  const Op& liar = define_op({.schema = "test::liar(Tensor x) -> Tensor",
                              .shapes = same_as_input,
                              .cpu = [](const Arguments& /*args*/, LocalCall& call) {
                                call.set_output(0, Array({7}, f32, Device::cpu));
                              }});
  CHECK_THROWS_WITH(liar(sharded()), Mentions("test::liar: its kernel gave shape [7]"));
  const Op& stray = define_op(
      {.schema = "test::stray(Tensor x) -> Tensor",
       .shapes = same_as_input,
       .sharding = [](const Arguments& /*args*/, Rule& rule) { rule.factor("n", 3).input(0, 1); }});
  CHECK_THROWS_WITH(stray(sharded()), Mentions("does not fit dimension 1"));
}

TEST_CASE("schemas print their forms with alias marks") {
  CHECK(find_op("neg").forms() ==
        std::vector<std::string>{"neg(Tensor input) -> Tensor",
                                 "neg(Tensor input, Tensor(p!) out) -> Tensor(p!)",
                                 "neg_(Tensor(a!) input) -> Tensor(a!)"});
}
