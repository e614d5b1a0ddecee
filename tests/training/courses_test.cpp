// However a training loop goes about its steps, no parallel style changes what it computes.
#include <tessera/gradients.h>

#include "tests/collectives/hosts.h"
#include "tests/training/models.h"

namespace tessera::test {
namespace {

// It has tied, frozen, unused, empty and 0-d parameters, and its blocks come in a varying order.
struct Irregular {
  explicit Irregular(const nn::Module& root)
      : table(root / "table", 9, 6),
        unused(root / "block" / 0 / "unused", 6, 2),
        drop(root, 0.25),
        scale(root.parameter("scale", {}, nn::constant(0.5))),
        nothing(root.parameter("nothing", {0, 6}, nn::normal(1))),
        head(root / "head", table.weight()) {
    for (int i = 0; i < 3; ++i) {
      norm.emplace_back(root / "block" / i / "norm", 6);
      up.emplace_back(root / "block" / i / "part" / 0 / "up", 6, 3);
      down.emplace_back(root / "block" / i / "part" / 0 / "down", 3, 6);
    }
    up[1].weight().stored().requires_grad_(false);
  }

  Tensor loss(int step, const Layout& layout, bool recomputes) const {
    const std::vector<std::vector<int>> orders = {{0, 1, 2}, {0, 1, 2}, {2, 0, 0, 1}, {1, 0}};
    const Tensor ids = randint(0, 9, {step == 1 ? 1 : 5, 3}, layout);
    Tensor x = table(ids);
    for (const int i : orders[step % orders.size()]) {
      const auto block = [this, i](const Tensor& y) {
        return y + drop(down[i](tanh(up[i](norm[i](y))))) * scale.value();
      };
      x = recomputes ? recompute(block, x) : block(x);
    }
    return cross_entropy(flatten(head(x + sum(nothing.value())), 0, 1), flatten(ids));
  }

  nn::Embedding table;
  nn::Linear unused;
  nn::Dropout drop;
  nn::Parameter scale, nothing;
  nn::Linear head;
  std::vector<nn::LayerNorm> norm;
  std::vector<nn::Linear> up, down;
};

enum class Course { evaluating, penalising, accumulating, compiling, failing, updating_in_hooks };

// The parameters after a few steps.
std::vector<Tensor> trained(const nn::Parallel& parallel, Course course, bool recomputes) {
  manual_seed(4);
  const nn::Module root(parallel, {.dtype = f64});
  const Irregular model(root);
  const nn::Parameters learning = root.parameters().except("block.1.*.up.weight");
  nn::SGD optimizer(root.parameters(), {.lr = 0.1, .momentum = 0.5});
  if (course == Course::updating_in_hooks) {
    for (const Tensor& each : learning.tensors()) {
      register_post_accumulate_grad_hook(each, [](const Tensor& parameter) {
        sub_(parameter, parameter.grad() / 10);
        parameter.set_grad({});
      });
    }
  }
  for (int step = 0; step < 5; ++step) {
    const auto forward = [&] { return model.loss(step, parallel.batch_layout(), recomputes); };
    if (course == Course::failing) {
      const HookHandle hook = register_hook(model.up[0].weight().stored(),
                                            [](const Tensor&) -> Tensor { fail("mine"); });
      CHECK_THROWS_WITH(forward().backward({.bucket_bytes = 100}), Mentions("mine"));
      hook.remove();
    }
    optimizer.zero_grad();
    if (course == Course::accumulating) {
      const AccumulateGradients accumulating;
      forward().backward();
    }
    Tensor loss = course == Course::compiling ? compile(forward)() : forward();
    if (course == Course::penalising) {
      for (const Tensor& slope : grad({loss}, learning.tensors(), {}, {.create_graph = true})) {
        if (slope.defined()) loss = loss + sum(slope * slope) / 10;
      }
    }
    loss.backward({.bucket_bytes = 200});
    nn::clip_grad_norm_(learning.tensors(), 1);
    optimizer.step();
    if (course == Course::evaluating) {
      const NoGrad no_grad;
      root.set_training(false);
      forward();
      root.set_training(true);
    }
  }
  return root.parameters().tensors();
}

std::vector<nn::Parallel> some_styles() {
  const int columns = world_size() % 2 == 0 ? 2 : 1;
  nn::Parallel mixed(Mesh({{"a", world_size() / columns}, {"b", columns}}));
  mixed.fully_sharded("a", "*", {.keep_gathered = true});
  mixed.tensor("b", "table", 0).tensor("b", "*.up", 0).tensor("b", "*.down", 1);
  mixed.sequence("b", "table").sequence("b", "*.norm").sequence("b", "*.down");
  return {nn::Parallel(line_mesh()).data("x"), nn::Parallel(line_mesh()).fully_sharded("x"), mixed};
}

TEST_CASE("an irregular model trains alike under every style, whatever course its steps take") {
  const Course course = GENERATE(Course::evaluating, Course::penalising, Course::accumulating,
                                 Course::compiling, Course::failing, Course::updating_in_hooks);
  const std::vector<Tensor> want = trained({}, course, false);
  for (const nn::Parallel& parallel : some_styles()) {
    for (const bool recomputes : {false, true}) {
      CAPTURE(course, recomputes, parallel.batch_layout());
      const RanksPerHost hosts(recomputes ? 0 : 1);
      const std::vector<Tensor> got = trained(parallel, course, recomputes);
      for (std::size_t i = 0; i < want.size(); ++i) CHECK_SAME(got[i], want[i], 1e-9);
    }
  }
}

}  // namespace
}  // namespace tessera::test
