#include "src/verify/checker.h"

#include <tessera/extend/check.h>

#include "collectives/attempt.h"
#include "src/array/backend.h"
#include "src/dispatch/names.h"

namespace tessera::verify {
namespace {

std::string describe(const Case& test, const Trial& trial) {
  std::string text;
  for (int operand = 0; operand < std::ssize(test.inputs); ++operand) {
    const Values& input = test.inputs[operand];
    text += fmt::format("\n  with {} = {}{}:{}", operand_name(test.arguments, operand), input.dtype,
                        input.shape, trial.layouts[operand]);
  }
  if (trial.rounds == nullptr) return text;
  for (const std::string& line : trial.rounds->forced()) text += "\n  forcing " + line;
  return text;
}

Case case_of(const Call& call, const CheckOptions& options) {
  require(call.out.empty(), "the example cannot have an 'out'");
  Case test{.op = call.op, .arguments = call.args, .tolerance = {options.rtol, options.atol}};
  test.arguments.add_defaults();
  test.arguments.check();
  test.reference_device = call.operands[0].device();
  const Implementation& op = call.op.implementation;
  const bool has_gradient = op.gradient != nullptr || op.composite != nullptr;
  const bool some_ask = std::any_of(call.operands.begin(), call.operands.end(),
                                    [](const Tensor& tensor) { return tensor.requires_grad(); });
  for (int operand = 0; operand < std::ssize(call.operands); ++operand) {
    const Tensor& tensor = call.operands[operand];
    test.inputs.push_back(read_input(tensor));
    if (some_ask ? tensor.requires_grad() : has_gradient && is_floating(tensor.dtype())) {
      test.differentiated.push_back(operand);
    }
  }
  return test;
}

}  // namespace

Checker::Checker(Mesh mesh, Thoroughness thoroughness)
    : mesh_(std::move(mesh)), thoroughness_(thoroughness) {
  backend(mesh_.device());
}

std::optional<std::string> Checker::problem_with(const std::function<Case()>& make,
                                                 std::uint64_t seed) {
  std::optional<Case> test;
  Dice dice(seed);
  std::vector<Layouts> all;
  const auto prepare = [&] {
    complete(test.emplace(make()));
    all = layouts_for(*test, dice);
  };
  if (auto problem = attempt(prepare)) return problem;

  for (Layouts& layouts : all) {
    CandidateRounds rounds;
    const Trial trial{std::move(layouts), mesh_.device(), dice.next(),
                      thoroughness_.every_candidate ? &rounds : nullptr, thoroughness_.compiled};
    do {
      ++runs_;
      if (const auto problem = attempt([&] { replay(*test, trial); })) {
        return *problem + describe(*test, trial);
      }
    } while (rounds.next());
  }
  return std::nullopt;
}

// Plain tensors come first, so that a fault that has nothing to do with sharding shows as such.
std::vector<Layouts> Checker::layouts_for(const Case& test, Dice& dice) const {
  const int samples = thoroughness_.samples.value_or(12 * mesh_.ndim());
  std::vector<Layouts> all = layouts_to_try(mesh_, test.inputs, samples, dice);
  all.insert(all.begin(), Layouts(test.inputs.size()));
  if (test.must_be_refused) return all;
  for (Layouts& layouts : layouts_that_pass(mesh_, test.arguments, test.inputs)) {
    all.push_back(std::move(layouts));
  }
  return all;
}

}  // namespace tessera::verify

namespace tessera {

void check_call(const Mesh& mesh, const Call& call, const CheckOptions& options) {
  require(mesh.size() == world_size(), "check_op: mesh {} has {} of the job's {} ranks, not all",
          mesh, mesh.size(), world_size());
  const auto problem = verify::Checker(mesh, {.every_candidate = true})
                           .problem_with([&] { return verify::case_of(call, options); }, 0);
  if (problem) fail("{} fails its check on mesh {}: {}", call.op.name(), mesh, *problem);
}

}  // namespace tessera
