// Buffers, retained graphs, hooks, threads and functions with gradients of their own.
#include <tessera/function.h>

#include <thread>

#include "src/dispatch/tensor_impl.h"
#include "tests/autograd/spy.h"

namespace tessera::test {
namespace {

// Gives `w` these two terms, and says which of them their sum was written over: 0 for neither.
int buffer_of_sum(const std::function<Tensor()>& first, const std::function<Tensor()>& second,
                  const BackwardOptions& options = {}) {
  const Tensor w = zeros({4}, {.requires_grad = true});
  const Tensor out = zeros({4});
  record_step(out, {w, w}, [&](const Tensor& /*gradient*/) { return Tensors{first(), second()}; });
  int written = 0;
  {
    const Spy spy([&](const Call& call) {
      for (int i = 0; i < 2 && call.op.name() == "add" && !call.out.empty(); ++i)
        written += shares_memory(call.out[0], call.operands[i]) ? i + 1 : 0;
    });
    out.backward(ones({4}), options);
  }
  CHECK_SAME(w.grad(), full({4}, 2.0));
  w.set_grad({});
  return written;
}

TEST_CASE("terms are added in place only into a dense buffer that nothing else holds") {
  const auto fresh = [] { return ones({4}); };
  const Tensor kept = ones({4});
  const auto held = [&] { return Tensor(kept); };
  CHECK(buffer_of_sum(fresh, fresh) == 1);
  CHECK(buffer_of_sum(held, fresh) == 2);
  CHECK(buffer_of_sum(held, held) == 0);
  CHECK(buffer_of_sum([&] { return kept.detach(); }, held) == 0);
  CHECK(buffer_of_sum([] { return expand(ones({1}), {4}); }, held) == 0);
  CHECK(buffer_of_sum([] { return slice(ones({8}), 0, 0, 8, 2); }, held) == 0);
  CHECK(buffer_of_sum(fresh, fresh, {.create_graph = true}) == 0);
  CHECK_SAME(kept, ones({4}));
}

TEST_CASE("a lookup adds its rows to the gradient that its table has so far") {
  const Placement table_placement = GENERATE(Placement(Replicate()), Placement(Shard(0)));
  Arbitrary any(0);
  const Tensor table = parameter(any.small_integers({900, 8}), table_placement);
  Tensor ids = tensor({7, 899, 7, 0, 450});
  if (table_placement.is_replicate()) ids = by_rows(ids);
  const auto loss = [&] {
    const Tensor rows = embedding(ids, table, {.padding_idx = 0});
    return sum(linear(rows, table) * linear(rows, table.detach()));
  };
  // A recorded pass adds nothing in place.
  const Tensor want = grad({loss()}, {table}, {}, {.create_graph = true})[0];
  int dense_terms = 0;
  const Spy spy([&](const Call& call) {
    if (call.op.name() == "embedding_backward" && call.out.empty()) ++dense_terms;
  });
  loss().backward();
  CHECK(dense_terms == 0);
  CHECK_SAME(table.grad(), want);

  // This sum is the user's seed, which must stay as it is.
  const Tensor plain = ones({900, 8}, {.requires_grad = true}), seed = ones({900, 8});
  const Tensor rows = embedding(tensor({3}), plain);
  CHECK(peak_of([&] { backward({plain, rows}, {seed, ones({1, 8})}); }) < 1.5 * 900 * 8 * 4);
  CHECK(sum(plain.grad()).item<float>() == 901 * 8);
  CHECK_SAME(seed, ones({900, 8}));
}

TEST_CASE("a gradient that the user still holds is not written to") {
  const Tensor w = parameter(ones({4}), Shard(0));
  sum(w).backward();
  const Tensor before = w.grad();
  sum(w).backward();
  CHECK_SAME(before, ones({4}));
  CHECK_SAME(w.grad(), full({4}, 2.0));
}

TEST_CASE("undefined gradients are skipped") {
  const Tensor w = ones({2}, {.requires_grad = true}), unreached = w.detach().requires_grad_();
  const Tensor behind = unreached * 2, out = zeros({2});
  register_hook(behind, [](const Tensor&) -> Tensor { fail("a hook ran without a gradient"); });
  record_step(out, {w, w, behind}, [](const Tensor& g) { return Tensors{Tensor(), g, Tensor()}; });
  int sums = 0;
  {
    const Spy spy([&](const Call& call) { sums += call.op.name() == "add" ? 1 : 0; });
    out.backward(ones({2}));
  }
  CHECK(sums == 0);
  CHECK_SAME(w.grad(), ones({2}));
  CHECK_FALSE(unreached.grad().defined());
}

TEST_CASE("a retained graph serves until a pass frees it") {
  const Tensor w = parameter(tensor({1.0F, 2.0F, 3.0F}), Shard(0));
  const auto loss_of = [](const Tensor& x) { return sum(x * x * x); };
  const Tensor loss = GENERATE(false, true) ? compile(loss_of)(w) : loss_of(w);
  loss.backward({.retain_graph = true});
  CHECK_SAME(grad({loss}, {w}, {}, {.retain_graph = true})[0], w.grad());
  loss.backward();
  CHECK_SAME(w.grad(), tensor({6.0F, 24.0F, 54.0F}));
  CHECK_THROWS_WITH(loss.backward(), Mentions("retain_graph"));
}

TEST_CASE("`grad` runs only the nodes that lead to its inputs") {
  const Tensor a = parameter(ones({3})), b = parameter(full({3}, 2.0));
  const Tensor of_b = sum(b * b);
  CHECK_SAME(grad({sum(a * a) + of_b}, {a})[0], full({3}, 2.0));
  CHECK_SAME(grad({of_b}, {b})[0], full({3}, 4.0));
}

TEST_CASE("hooks see whole gradients in order, may replace them, and can be removed") {
  const Tensor w = parameter(ones({2}));
  const Tensor x = by_rows(ones({5, 2}));
  std::string heard;
  const auto run = [&] {
    const Tensor hidden = reshape(w * 3, {1, 2});
    register_hook(hidden, [&](const Tensor& gradient) {
      heard += 'h';
      CHECK(gradient.layout() == w.layout());
      CHECK_SAME(gradient, full({1, 2}, 10.0));
      return full({1, 2}, 1.0, {.dtype = f64});
    });
    w.set_grad({});
    sum(x * hidden + x * hidden).backward();
  };
  const HookHandle doubling = register_hook(w, [&](const Tensor& gradient) {
    heard += 'w';
    return gradient * 2;
  });
  HookHandle once;
  once = register_post_accumulate_grad_hook(w, [&](const Tensor& updated) {
    heard += 'p';
    CHECK_SAME(updated.grad(), full({2}, 6.0));
    once.remove();
  });
  run();
  CHECK_SAME(grad({sum(w)}, {w})[0], full({2}, 2.0));
  doubling.remove();
  doubling.remove();
  run();
  CHECK(heard == "hwpwh");
  CHECK_SAME(w.grad(), full({2}, 3.0));
}

TEST_CASE("a hook on a value inside a fused group sees what flows there too") {
  const Tensor w = parameter(tensor({1.0F, 2.0F}), Shard(0));
  const auto [inner, outer] = compile([&] {
    const Tensor doubled = w * 2;
    return std::pair(doubled, doubled * doubled);
  })();
  register_hook(inner, [](const Tensor& gradient) {
    CHECK_SAME(gradient, tensor({5.0F, 9.0F}));
    return gradient * 10;
  });
  sum(inner + outer).backward();
  CHECK_SAME(w.grad(), tensor({100.0F, 180.0F}));
}

TEST_CASE("hooks that break the rules are refused, and keep no parameter alive") {
  const std::int64_t before = bytes_in_use();
  {
    const Tensor w = parameter(ones({2}));
    CHECK_THROWS_WITH(register_hook(w.detach(), [](const Tensor& g) { return g; }),
                      Mentions("does not require gradients"));
    CHECK_THROWS_WITH(register_post_accumulate_grad_hook(w * 2, [](const Tensor&) {}),
                      Mentions("not a parameter"));
    register_post_accumulate_grad_hook(w, [](const Tensor&) {});
    const HookHandle wrong = register_hook(w, [](const Tensor&) { return ones({3}); });
    CHECK_THROWS_WITH(sum(w).backward(), Mentions("a hook answered") && Mentions("f32[3]"));
    wrong.remove();
    register_hook(w, [](const Tensor& gradient) { return gradient.zero_(); });
    CHECK_THROWS_WITH(sum(w).backward(), Mentions("a hook wrote"));
  }
  CHECK(bytes_in_use() == before);
}

TEST_CASE("threads run backward passes of their own, also through one parameter") {
  constexpr int kThreads = 4, kPasses = 200;
  const Tensor shared = ones({8}, {.requires_grad = true});
  std::vector<Tensor> own;
  std::vector<std::thread> threads;
  for (int i = 0; i < kThreads; ++i) {
    own.push_back(full({8}, i + 1.0, {.requires_grad = true}));
    threads.emplace_back([&shared, w = own.back(), is_deferred = i % 2 == 0] {
      for (int pass = 0; pass < kPasses; ++pass) {
        const AccumulateGradients accumulating(is_deferred);
        sum(shared * w + shared).backward();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Tensor& w : own) CHECK_SAME(w.grad(), full({8}, 1.0 * kPasses));
  CHECK_SAME(shared.grad(), full({8}, (1 + 2 + 3 + 4 + kThreads) * 1.0 * kPasses));
}

struct Cube {
  static constexpr std::string_view name = "cube";
  static constexpr bool twice_differentiable = true;
  Saved x;

  Tensor forward(const Tensor& input) {
    x = input;
    return input * input * input;
  }
  Tensor backward(const Tensor& grad) const { return grad * x.get() * x.get() * 3; }
};

// `a * b * factor`, and `a` itself with its gradient reversed.
struct ProductAndReversal {
  static constexpr std::string_view name = "product_and_reversal";
  Saved a, scaled_b;

  std::array<Tensor, 2> forward(const Tensor& left, double factor, const Tensor& right) {
    a = left * factor;
    scaled_b = right * factor;
    return {left * scaled_b.get(), left};
  }
  std::array<Tensor, 2> backward(const Tensor& of_product, const Tensor& of_left) const {
    return {of_product * scaled_b.get() - of_left, of_product * a.get()};
  }
};

TEST_CASE("a function's own gradient is used, under any layout and to any order") {
  const Tensor w = parameter(tensor({1.0F, 2.0F, 3.0F}), Shard(0));
  const Tensor slope = grad({sum(apply_function<Cube>(w))}, {w}, {}, {.create_graph = true})[0];
  CHECK_SAME(slope, tensor({3.0F, 12.0F, 27.0F}));
  CHECK_SAME(grad({sum(slope)}, {w})[0], tensor({6.0F, 12.0F, 18.0F}));

  const Tensor b = parameter(tensor({5.0F}));
  const auto [product, reversed] = apply_function<ProductAndReversal>(w, 2.0, b);
  CHECK_FALSE(shares_memory(reversed, w));
  sum(product).backward({.retain_graph = true});
  CHECK_SAME(b.grad(), tensor({12.0F}));
  sum(reversed).backward();
  CHECK_SAME(w.grad(), full({3}, 9.0));
  CHECK_THROWS_WITH(sum(product).backward(), Mentions("product_and_reversal") && Mentions("freed"));
  CHECK_FALSE(apply_function<Cube>(w.detach()).requires_grad());
}

TEST_CASE(
    "a function's saved tensors are checked, and it has no second derivative unless it says") {
  const Tensor w = parameter(ones({3}), Shard(0));
  const Tensor hidden = w * 2;
  const Tensor cubed = apply_function<Cube>(hidden);
  add_(hidden, 1);
  CHECK_THROWS_WITH(sum(cubed).backward(), Mentions("the gradient of cube") &&
                                               Mentions("changed in place") &&
                                               Mentions("engine_test.cpp"));
  const Tensor product = apply_function<ProductAndReversal>(w, 1.0, w)[0];
  const Tensor slope = grad({sum(product)}, {w}, {}, {.create_graph = true})[0];
  CHECK_THROWS_WITH(sum(slope).backward(),
                    Mentions("product_and_reversal") && Mentions("no second derivative"));
}

TEST_CASE("a tensor that can be made again is not kept, unless it has been written to") {
  const Tensor x = ones({2, 4}, {.requires_grad = true});
  int remade = 0;
  const auto weight = [] { return full({4, 4}, 2.0); };
  const bool is_written = GENERATE(false, true), is_compiled = GENERATE(false, true);
  Tensor loss;
  std::weak_ptr<Storage> memory;
  {
    const Tensor w = weight();
    w.impl().remake = std::make_shared<const std::function<Tensor()>>([&] {
      ++remade;
      return weight();
    });
    if (is_written) w.detach().fill_(3);
    memory = w.impl().local.storage();
    const auto use = [&] {
      return sum(matmul(x, transpose(w, 0, 1))) + sum(x * select(w, 0, 0) + 1);
    };
    loss = is_compiled ? compile(use)() : use();
  }
  CHECK(memory.expired() == !is_written);
  loss.backward();
  CHECK(remade == (is_written ? 0 : 2));
  CHECK_SAME(x.grad(), full({2, 4}, is_written ? 15.0 : 10.0));
}

}  // namespace
}  // namespace tessera::test
