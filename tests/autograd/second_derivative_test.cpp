// Every op's second derivative agrees with finite differences of its gradient, or is refused by
// name. The arguments are those that tests/cases has for it.
#include <filesystem>
#include <set>

#include "src/cli/verify/case_file.h"
#include "src/verify/replay.h"
#include "tests/autograd/spy.h"

namespace tessera::test {
namespace {

using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

// The gradient of a loss that is not linear in the outputs, so that it depends on them too.
std::vector<Tensor> slopes(const Function& function, const std::vector<Tensor>& variables,
                           bool create_graph) {
  Arbitrary any(1);
  std::vector<Tensor> losses;
  for (const Tensor& output : function(variables)) {
    if (output.requires_grad())
      losses.push_back(sum(output * (any.normal(output.shape(), f64) + output / 4)));
  }
  std::vector<Tensor> gradients = grad(losses, variables, {}, {.create_graph = create_graph});
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(variables[i]);
  }
  return gradients;
}

// Compares the Hessian's product with one direction, at `point` under each of the layouts.
void check_curvature(const Function& function, const std::vector<Tensor>& point,
                     const std::function<std::vector<Tensor>(int round)>& placed, int rounds) {
  constexpr double kStep = 1e-6;
  Arbitrary any(2);
  std::vector<Tensor> direction;
  for (const Tensor& each : point) direction.push_back(any.normal(each.shape(), f64));
  const auto slopes_at = [&](double step) {
    std::vector<Tensor> moved;
    for (std::size_t i = 0; i < point.size(); ++i)
      moved.push_back((point[i].detach() + direction[i] * step).requires_grad_());
    return slopes(function, moved, false);
  };
  const std::vector<Tensor> below = slopes_at(-kStep), at = slopes_at(0), above = slopes_at(kStep);

  for (int round = 0; round < rounds; ++round) {
    CAPTURE(round);
    const std::vector<Tensor> variables = placed(round);
    const std::vector<Tensor> first = slopes(function, variables, true);
    std::vector<Tensor> along;
    for (std::size_t i = 0; i < first.size(); ++i) {
      CHECK_SAME(first[i], at[i], 1e-9);
      if (first[i].requires_grad()) along.push_back(sum(first[i] * direction[i]));
    }
    const std::vector<Tensor> second = grad(along, variables);
    for (std::size_t i = 0; i < second.size(); ++i) {
      CHECK_SAME(second[i].defined() ? second[i] : zeros_like(at[i]),
                 (above[i] - below[i]) / (2 * kStep), 1e-5);
    }
  }
}

bool gives_floats(const verify::Case& test) {
  const verify::Layouts plain(test.inputs.size());
  const std::vector<Tensor> outputs = call(test, verify::place_all(test.inputs, {plain}));
  return is_floating(outputs[0].dtype());
}

// Returns false if the case computes in less than f64, or gives nothing to differentiate.
bool check_case(verify::Case test, const Mesh& mesh, verify::Dice& dice) {
  for (verify::Values& input : test.inputs)
    input.dtype = is_floating(input.dtype) ? f64 : input.dtype;
  if (test.differentiated.empty()) {
    for (int i = 0; i < std::ssize(test.inputs); ++i) {
      if (test.inputs[i].dtype == f64) test.differentiated.push_back(i);
    }
  }
  std::vector<Tensor> operands;
  const auto placed = [&](int round) {
    verify::Layouts layouts;
    for (const verify::Values& input : test.inputs)
      layouts.push_back(round == 0 ? Layout() : random_layout(mesh, input, dice));
    operands = place_all(test.inputs, {layouts, mesh.device()});
    std::vector<Tensor> variables;
    for (const int i : test.differentiated) variables.push_back(operands[i].requires_grad_());
    return variables;
  };
  const Function function = [&](const std::vector<Tensor>& variables) {
    std::vector<Tensor> given = operands;
    for (std::size_t i = 0; i < variables.size(); ++i) given[test.differentiated[i]] = variables[i];
    return call(test, given);
  };
  const std::vector<Tensor> point = placed(0);
  const std::vector<Tensor> outputs = function(point);
  const auto is_variable = [](const Tensor& out) {
    return out.requires_grad() && out.dtype() == f64;
  };
  if (std::none_of(outputs.begin(), outputs.end(), is_variable)) return false;
  check_curvature(function, point, placed, world_size() > 1 ? 3 : 2);
  return true;
}

TEST_CASE("every op has the right second derivative, or refuses it by name") {
  std::set<std::string> files, floating, checked, refused;
  for (const auto& entry : std::filesystem::directory_iterator(CASES_FOLDER)) {
    if (entry.path().extension() == ".jsonl") files.insert(entry.path());
  }
  const Mesh mesh = all_meshes().back();
  verify::Dice dice(0);
  for (const std::string& path : files) {
    cli::CaseFile file(path);
    for (const JsonLine& line : file.lines()) {
      CAPTURE(line.place);
      const verify::Case test = file.read(line.value);
      const std::string name(test.op.name());
      if (test.must_be_refused) continue;
      if (gives_floats(test)) floating.insert(name);
      // Cases with known answers lie on kinks and poles.
      if (!test.expected.outputs.empty()) continue;
      if (test.differentiated.empty() && (checked.contains(name) || refused.contains(name)))
        continue;
      try {
        if (check_case(test, mesh, dice)) checked.insert(name);
      } catch (const Error& error) {
        CHECK_THAT(error.what(), Mentions("of " + name) && Mentions("no second derivative"));
        refused.insert(name);
      }
    }
  }
  CHECK(refused == std::set<std::string>{"batch_norm", "cross_entropy", "lgamma", "qr",
                                         "scaled_dot_product_attention"});
  for (const Op* op : all_ops()) {
    const std::string name(op->name());
    if (!op->implementation.gradient || !floating.contains(name)) continue;
    CAPTURE(name);
    CHECK((checked.contains(name) || refused.contains(name)));
  }
}

void check_function(const Function& function, const Tensor& whole) {
  const auto placed = [&](int round) {
    return std::vector{parameter(whole, round == 0 ? Placement(Replicate()) : Shard(0))};
  };
  check_curvature(function, {by_rows(whole)}, placed, 2);
}

TEST_CASE("second derivatives pass through moves, local parts, writes and zero factors") {
  const Mesh mesh = line_mesh();
  const Tensor whole = Arbitrary(0).normal({5, 3}, f64);
  const auto through = [&](const std::function<Tensor(const Tensor&)>& step) {
    check_function([&](const auto& in) { return std::vector{step(sin(in[0]))}; }, whole);
  };
  through([&](const Tensor& x) { return redistribute(x, {mesh, {Shard(1)}}) * x; });
  through([&](const Tensor& x) { return full_tensor(x) * sum(x); });
  through([&](const Tensor& x) {
    return from_local(exp(to_local(x, {mesh, {Shard(0)}})), {mesh, {Shard(0)}});
  });
  through([&](const Tensor& x) {
    const Tensor copy = x * 2;
    mul_(narrow(copy, 1, 1, 2), narrow(x, 1, 0, 2));
    return tanh_(copy);
  });
  through([&](const Tensor& x) {
    Generator generator;
    return dropout(x, {.generator = &generator});
  });
  check_function([](const auto& in) { return std::vector{prod(in[0], 1)}; },
                 tensor({{2.0, 0.0, 3.0}, {0.0, 5.0, 0.0}, {0.0, 0.0, 0.0}}).to(f64));
}

TEST_CASE("higher derivatives are right at an exponent of 0, and at any number of zero factors") {
  const auto slope = [](const Tensor& y, const Tensor& x) {
    return grad({sum(y)}, {x}, {}, {.create_graph = true})[0];
  };
  const Tensor base = parameter(tensor({2.0, 0.25}), Shard(0));
  const Tensor exponent = parameter(tensor({0.0, 0.0}));
  CHECK_SAME(slope(slope(pow(base, exponent), base), exponent), tensor({0.5, 4.0}), 1e-12);
  CHECK_SAME(slope(slope(pow(base, exponent), exponent), base), tensor({0.5, 4.0}), 1e-12);
  const Tensor flat = slope(pow(base - 2, exponent), base);
  CHECK_SAME(flat, tensor({0.0, 0.0}));
  CHECK_SAME(slope(flat, base), tensor({0.0, 0.0}));
  // The slope along the exponent is NaN here, and nobody asks for it.
  CHECK_SAME(slope(slope(pow(-base, exponent + 2), base), base), tensor({2.0, 2.0}), 1e-12);

  // Each derivative takes one factor out.
  const Tensor x = parameter(tensor({0.0, 3.0, 0.0, 0.0, 5.0}), Shard(0));
  for (const Tensor& product : {prod(x), prod(x, 0)}) {
    const Tensor third = slope(select(slope(select(slope(product, x), 0, 0), x), 0, 2), x);
    CHECK_SAME(third, tensor({0.0, 0.0, 0.0, 15.0, 0.0}));
    CHECK_SAME(slope(select(third, 0, 3), x), tensor({0.0, 5.0, 0.0, 0.0, 3.0}));
  }
}

TEST_CASE("derivatives go on to any order, and a fused group refuses them") {
  const Tensor x = parameter(tensor({1.0F, 2.0F}), Shard(0));
  Tensor slope = pow(x, 4);
  for (int order = 0; order < 3; ++order)
    slope = grad({sum(slope)}, {x}, {}, {.create_graph = true})[0];
  CHECK_SAME(slope, tensor({24.0F, 48.0F}), 1e-6);

  sum(x * x * x).backward({.create_graph = true});
  CHECK_SAME(grad({sum(x.grad())}, {x})[0], tensor({6.0F, 12.0F}));
  x.set_grad({});

  const Tensor fused = compile([&] { return sum(sin(x) * x); })();
  slope = grad({fused}, {x}, {}, {.create_graph = true})[0];
  CHECK_THROWS_WITH(sum(slope).backward(), Mentions("fused") && Mentions("no second derivative"));
}

}  // namespace
}  // namespace tessera::test
