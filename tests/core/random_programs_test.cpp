// Random chains of ops, views, writes and redistributions, run plain and sharded side by side.
#include <tessera/extend/mode.h>

#include "src/dispatch/plan.h"
#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr double kTolerance = 1e-9;
constexpr std::int64_t kMostElements = 500;

// One value of the program, on one rank and on the mesh.
struct Twin {
  Tensor plain;
  Tensor sharded;
};

class RandomProgram {
 public:
  explicit RandomProgram(int seed) : any_(seed), mesh_(any_.mesh()) {}

  // Empty if the two runs agree on every value and gradient.
  std::string run(int steps, bool is_compiled = false) {
    try {
      for (int i = 0; i < 2; ++i) values_.push_back(parameter(any_.shape()));
      compile(
          [&] {
            for (int i = 0; i < steps; ++i) step();
            // What nobody holds may be fused, moved or left out.
            if (is_compiled)
              std::erase_if(values_, [&](const Twin& /*value*/) { return any_.one_in(2); });
          },
          {.fuse = is_compiled})();
      return compare();
    } catch (const Error& error) {
      return trace_ + error.what();
    }
  }

 private:
  using Unary = std::function<Tensor(const Tensor&)>;
  using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;

  Twin constant(const Tensor& whole) {
    return {whole, place(whole, any_.layout(mesh_, whole.shape()))};
  }

  Twin parameter(const Shape& shape) {
    const Twin leaf = constant(any_.normal(shape, f64));
    parameters_.push_back({leaf.plain.requires_grad_(), leaf.sharded.requires_grad_()});
    return {leaf.plain.clone(), leaf.sharded.clone()};
  }

  // An earlier value of this shape, or a new one that broadcasts to it.
  Twin partner(Shape shape) {
    for (const Twin& value : values_) {
      if (value.plain.shape() == shape && any_.one_in(2)) return value;
    }
    for (std::int64_t& size : shape) size = any_.one_in(5) ? 1 : size;
    return parameter(shape);
  }

  void push(const std::string& name, const Twin& x, const Twin& y, const Binary& op) {
    trace_ += fmt::format("{}({} {}, {} {})\n", name, x.plain.shape(), x.sharded.layout(),
                          y.plain.shape(), y.sharded.layout());
    const Tensor sharded = op(x.sharded, y.sharded);
    const DisableModes never_compiled;
    values_.push_back({op(x.plain, y.plain), sharded});
  }

  void push(const std::string& name, const Twin& x, const Unary& op) {
    push(name, x, x, [&](const Tensor& a, const Tensor& /*same*/) { return op(a); });
  }

  void step() {
    const Twin x = values_[values_.size() - any_.integer(1, std::min<int>(values_.size(), 4))];
    const int dim = any_.integer(0, std::max(x.plain.dim() - 1, 0));
    const bool has_elements = x.plain.dim() > 0 && x.plain.numel() > 0;
    switch (any_.integer(0, has_elements ? 7 : 3)) {
      case 0:
        return pointwise(x);
      case 1:
        return write(x);
      case 2:
        return regroup(x, dim);
      case 3:
        return move(x);
      case 4:
        return take(x, dim);
      case 5:
        return reduce(x, dim);
      case 6:
        return along(x, dim);
      default:
        return contract(x, dim);
    }
  }

  void pointwise(const Twin& x) {
    const Twin y = partner(x.plain.shape());
    switch (any_.integer(0, 4)) {
      case 0:
        return push("tanh", x, [](const Tensor& a) { return tanh(a.clone()); });
      case 1:
        return push("scale", x, [](const Tensor& a) { return -a * 0.75; });
      case 2:
        return push("add", x, y, [](const Tensor& a, const Tensor& b) { return a + b; });
      case 3:
        return push("mul", x, y,
                    [](const Tensor& a, const Tensor& b) { return a.clone() * sin(b.clone()); });
      default:
        return push("sub", x, y, [](const Tensor& a, const Tensor& b) { return b - a; });
    }
  }

  // A layout may turn a write into an error, and then neither run writes.
  void write(const Twin& x) {
    const Twin y = partner(x.plain.shape());
    const int kind = any_.integer(0, 3);
    const auto apply = [kind](const Tensor& a, const Tensor& b) {
      return kind == 0 ? add_(a, b) : kind == 1 ? a.copy_(b) : kind == 2 ? sin_(a) : a.fill_(0.25);
    };
    trace_ += fmt::format("write {} ({} {}, {})\n", kind, x.plain.shape(), x.sharded.layout(),
                          y.sharded.layout());
    try {
      apply(x.sharded, y.sharded);
    } catch (const Error& error) {
      const std::string message = error.what();
      if (message.find("is a copy") == std::string::npos &&
          message.find("share memory") == std::string::npos)
        throw;
      return;
    }
    apply(x.plain, y.plain);
  }

  void regroup(const Twin& x, int dim) {
    const int other = any_.integer(0, std::max(x.plain.dim() - 1, 0));
    Shape reversed = x.plain.shape();
    std::reverse(reversed.begin(), reversed.end());
    const bool may_grow = x.plain.dim() < 4 && x.plain.numel() < kMostElements;
    switch (any_.integer(0, may_grow ? 6 : 3)) {
      case 0:
        return push("transpose", x, [&](const Tensor& a) { return transpose(a, dim, other); });
      case 1:
        return push("flatten", x, [&](const Tensor& a) { return flatten(a, dim); });
      case 2:
        return push("reshape", x, [&](const Tensor& a) { return reshape(a, reversed); });
      case 3:
        return push("squeeze", x, [&](const Tensor& a) { return squeeze(a); });
      case 4:
        return push("unsqueeze", x, [&](const Tensor& a) { return unsqueeze(a, dim); });
      case 5:
        return push("stack", x, [&](const Tensor& a) { return stack({a, -a}, dim); });
      default:
        Shape larger = x.plain.shape();
        larger.insert(larger.begin(), 2);
        return push("expand", x, [&](const Tensor& a) { return expand(a, larger); });
    }
  }

  void move(const Twin& x) {
    const Layout layout = any_.layout(mesh_, x.plain.shape());
    push("redistribute to " + to_string(layout), x, [&](const Tensor& a) {
      // What a later reshape aliases depends on the order of dimensions in memory.
      const Tensor copy = contiguous(a.clone());
      return a.layout().has_mesh() ? redistribute(copy, layout) : copy;
    });
  }

  void take(const Twin& x, int dim) {
    const int size = static_cast<int>(x.plain.size(dim));
    const int start = any_.integer(0, size - 1);
    const int length = any_.integer(1, size - start);
    switch (any_.integer(0, 4)) {
      case 0:
        return push("narrow", x, [&](const Tensor& a) { return narrow(a, dim, start, length); });
      case 1:
        return push("slice", x, [&](const Tensor& a) { return slice(a, dim, start, size, 2); });
      case 2:
        return push("select", x, [&](const Tensor& a) { return select(a, dim, start); });
      case 3:
        return push("split", x,
                    [&](const Tensor& a) { return split(a, length, dim)[start / length]; });
      default:
        return push("cat", x, [&](const Tensor& a) {
          return cat({narrow(a, dim, start, length), a}, dim);
        });
    }
  }

  // These ops save what they read or give, so they work on copies that no later step can write to.
  void push_guarded(const std::string& name, const Twin& x, const Unary& op) {
    push(name, x, [&](const Tensor& a) { return op(a.clone()).clone(); });
  }

  void reduce(const Twin& x, int dim) {
    const bool keepdim = any_.one_in(2);
    const double order = std::array{1.0, 2.0, 3.5}[any_.integer(0, 2)];
    switch (any_.integer(0, 6)) {
      case 0:
        return push("sum", x, [&](const Tensor& a) { return sum(a, dim, {.keepdim = keepdim}); });
      case 1:
        return push("mean", x, [&](const Tensor& a) { return mean(a, dim, {.keepdim = keepdim}); });
      case 2:
        return push_guarded(
            "prod", x, [&](const Tensor& a) { return prod(cos(a), dim, {.keepdim = keepdim}); });
      case 3:
        return push_guarded("amax", untied(x),
                            [&](const Tensor& a) { return amax(a, dim, {.keepdim = keepdim}); });
      case 4:
        return push_guarded("var", x,
                            [&](const Tensor& a) { return var(a, dim, {.correction = 0}); });
      case 5:
        return push_guarded("logsumexp", x, [&](const Tensor& a) { return logsumexp(a, dim); });
      // A pending norm refuses negative values, so it is not left for later steps to write to.
      default:
        return push_guarded("norm", untied(x), [&](const Tensor& a) {
          return vector_norm(vector_norm(a, order, dim), order) + 1;
        });
    }
  }

  // Rounding order may break a tie or move a value off a kink, and gradients jump there.
  Twin untied(const Twin& x) {
    const Twin noise = constant(any_.normal(x.plain.shape(), f64));
    return {x.plain + noise.plain, x.sharded + noise.sharded};
  }

  void along(const Twin& x, int dim) {
    const int k = any_.integer(1, static_cast<int>(x.plain.size(dim)));
    switch (any_.integer(0, 4)) {
      case 0:
        return push_guarded("softmax", x, [&](const Tensor& a) { return softmax(a, dim); });
      case 1:
        return push_guarded("cumsum", x, [&](const Tensor& a) { return cumsum(a, dim); });
      case 2:
        return push_guarded("topk", untied(x),
                            [&](const Tensor& a) { return topk(a, k, dim).values; });
      case 3:
        return push_guarded("sort", untied(x),
                            [&](const Tensor& a) { return sort(a, dim).values; });
      default:
        return push_guarded("layer_norm", x, [&](const Tensor& a) {
          return layer_norm(a, {a.size(-1)}, {}, {}, {.eps = 0.1});
        });
    }
  }

  void contract(const Twin& x, int dim) {
    if (any_.one_in(2)) {
      const Twin weight = parameter({x.plain.size(-1), any_.integer(1, 5)});
      return push("matmul", x, weight,
                  [](const Tensor& a, const Tensor& b) { return matmul(a.clone(), b); });
    }
    std::vector<std::int64_t> positions(any_.integer(1, 5));
    for (std::int64_t& position : positions)
      position = any_.integer(0, static_cast<int>(x.plain.size(dim)) - 1);
    push("index_select", x, constant(tensor(positions)),
         [&](const Tensor& a, const Tensor& b) { return index_select(a, dim, b); });
  }

  std::string compare() {
    std::vector<Tensor> plain;
    std::vector<Tensor> sharded;
    std::vector<Tensor> seeds;
    std::string found;
    for (const Twin& value : values_) {
      found += difference(value.sharded, value.plain, kTolerance);
      if (!value.plain.requires_grad()) continue;
      plain.push_back(value.plain);
      sharded.push_back(value.sharded);
      seeds.push_back(any_.normal(value.plain.shape(), f64));
    }
    backward(plain, seeds);
    backward(sharded, seeds);
    for (const Twin& leaf : parameters_) {
      if (leaf.plain.grad().defined() != leaf.sharded.grad().defined())
        found += "one run has no gradient";
      if (found.empty() && leaf.plain.grad().defined())
        found += difference(leaf.sharded.grad(), leaf.plain.grad(), kTolerance);
    }
    return found.empty() ? found : trace_ + found;
  }

  Arbitrary any_;
  Mesh mesh_;
  std::vector<Twin> values_;
  std::vector<Twin> parameters_;
  std::string trace_;
};

}  // namespace

TEST_CASE("random programs give the one-rank values and gradients") {
  const int seed = GENERATE(range(0, 300));
  CAPTURE(seed);
  CHECK_THAT(RandomProgram(seed).run(12), Catch::Matchers::Equals(""));
}

TEST_CASE("random programs give the same when they are compiled") {
  const int seed = GENERATE(range(2000, 2300));
  CAPTURE(seed);
  const std::string failure = RandomProgram(seed).run(12, true);
  CAPTURE(failure);
  CHECK(failure.empty());
}

TEST_CASE("random programs agree under every candidate, not only the cheapest") {
  const int seed = GENERATE(range(1000, 1100));
  CAPTURE(seed);
  Arbitrary any(seed);
  const PlanChooser chooser([&](Rule& rule) {
    // A view that is made to move would refuse writes.
    if (rule.args.schema().is_view()) return rank_candidates(rule)[0];
    std::vector<Candidate> all = rank_candidates(rule, Breadth::exhaustive);
    // Ranks make different plain tensors, which must not put their choices out of step.
    return all.size() == 1 ? all[0] : all[any.integer(0, static_cast<int>(all.size()) - 1)];
  });
  CHECK_THAT(RandomProgram(seed).run(8), Catch::Matchers::Equals(""));
}

TEST_CASE("random programs catch a rule that is wrong") {
  if (world_size() == 1) return;
  const PlanChooser chooser([](Rule& rule) {
    if (rule.args.schema().name == "tanh") rule.passes(Partial(), {0});
    return rank_candidates(rule)[0];
  });
  int seed = 0;
  while (seed < 300 && RandomProgram(seed).run(12).empty()) ++seed;
  CHECK(seed < 300);
}
