#include "src/verify/replay.h"

#include <fmt/ranges.h>
#include <tessera/autograd.h>
#include <tessera/compile.h>
#include <tessera/factories.h>

#include <algorithm>

#include "collectives/attempt.h"
#include "src/dispatch/names.h"
#include "src/verify/factorizations.h"
#include "src/verify/slopes.h"

namespace tessera::verify {
namespace {

void run_backward(const Case& test, const std::vector<Tensor>& outputs, const Trial& trial) {
  require(test.seeds.size() == outputs.size(), "there are {} outputs, but 'seed' lists {}",
          outputs.size(), test.seeds.size());
  Dice dice(trial.seed);
  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!test.seeds[i]) continue;
    expect_same_type(fmt::format("seed {}", i), *test.seeds[i],
                     {outputs[i].shape(), outputs[i].dtype()});
    if (!outputs[i].requires_grad()) continue;
    const Layout& own = outputs[i].layout();
    const bool is_moved = own.has_mesh() && dice.below(4) == 0;
    const Layout layout =
        is_moved ? random_layout(own.mesh(), *test.seeds[i], dice) : own.resolved();
    roots.push_back(outputs[i]);
    seeds.push_back(place(*test.seeds[i], layout, trial.device));
  }
  if (!roots.empty()) backward(roots, seeds);
}

// An op alone would have nothing to fuse with, so its results are cloned, and in half of the trials
// its operands too.
std::vector<Tensor> call_compiled(const Case& test, std::vector<Tensor> operands,
                                  const Trial& trial) {
  return compile([&] {
    for (Tensor& operand : operands) operand = trial.seed % 2 == 0 ? operand : operand.clone();
    std::vector<Tensor> results = call(test, std::exchange(operands, {}));
    for (Tensor& result : results) result = result.clone();
    return results;
  })();
}

// All of a trial's collectives are here, so that no comparison can keep a rank from one.
Answer run(const Case& test, const Trial& trial) {
  const std::vector<Tensor> inputs = place_all(test.inputs, trial);
  for (const int operand : test.differentiated) inputs[operand].requires_grad_();
  std::vector<Tensor> outputs;
  {
    std::optional<PlanChooser> chooser;
    if (trial.rounds != nullptr) {
      chooser.emplace([&](Rule& rule) { return trial.rounds->choose(rule); });
    }
    outputs = trial.is_compiled ? call_compiled(test, inputs, trial) : call(test, inputs);
    if (!test.seeds.empty()) run_backward(test, outputs, trial);
  }

  Answer answer{{}, SomeValues(inputs.size())};
  for (const Tensor& output : outputs) answer.outputs.push_back(read_values(output));
  for (const int operand : test.differentiated) {
    const Tensor& input = inputs[operand];
    const Tensor gradient = input.grad();
    if (!gradient.defined()) {
      answer.gradients[operand] = zero_values(input.shape(), input.dtype());
      continue;
    }
    require(gradient.layout().resolved() == input.layout().resolved() &&
                (input.layout().pending() || !gradient.layout().pending()),
            "the gradient of {} has the layout {}, but should have its own, {}",
            operand_name(test.arguments, operand), gradient.layout(), input.layout());
    answer.gradients[operand] = read_values(gradient);
  }
  return answer;
}

void judge(const Case& test, const Answer& got) {
  const Answer& want = test.expected;
  require(got.outputs.size() == want.outputs.size(), "there are {} outputs, but should be {}",
          got.outputs.size(), want.outputs.size());
  if (test.check == "svd") {
    expect_svd_of(test.inputs[0], got.outputs, want.outputs, test.tolerance);
  } else if (test.check == "qr") {
    expect_qr_of(test.inputs[0], got.outputs, want.outputs, test.tolerance);
  } else {
    for (int i = 0; i < std::ssize(got.outputs); ++i) {
      expect_close(result_name(test.arguments.schema(), i), got.outputs[i], want.outputs[i],
                   test.tolerance);
    }
  }
  for (const int operand : test.differentiated) {
    expect_close("the gradient of " + operand_name(test.arguments, operand),
                 *got.gradients[operand], *want.gradients[operand], test.tolerance);
  }
}

std::uint64_t hash_of(const Answer& answer) {
  std::uint64_t hash = 0;
  for (const Values& output : answer.outputs) hash = mix_values(hash, output);
  for (const auto& gradient : answer.gradients) {
    if (gradient) hash = mix_values(hash, *gradient);
  }
  return hash;
}

SomeValues random_seeds(const std::vector<Values>& outputs) {
  Generator generator;
  SomeValues seeds(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!is_floating(outputs[i].dtype)) continue;
    seeds[i] =
        read_values(randn(outputs[i].shape, {outputs[i].dtype, Device::cpu, false, &generator}));
  }
  return seeds;
}

}  // namespace

const std::vector<Candidate>& CandidateRounds::candidates_of(const Rule& rule) {
  decltype(Plan::key) key;
  rule.args.append_key(key);
  for (const Spec& input : rule.inputs) key.push_back(input->hash);
  std::vector<Candidate>& candidates = searched_[mix_all(0, key)];
  if (!candidates.empty()) return candidates;
  candidates = rank_candidates(rule, Breadth::exhaustive);
  // Costs change with what earlier ops were made to do, so the turns go by name.
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Candidate& a, const Candidate& b) { return a.choices < b.choices; });
  return candidates;
}

Candidate CandidateRounds::choose(const Rule& rule) {
  const std::vector<Candidate>& candidates = candidates_of(rule);
  most_candidates_ = std::max(most_candidates_, candidates.size());
  const Candidate& chosen = candidates[round_ % candidates.size()];
  if (chosen.choices.empty()) return chosen;
  forced_.push_back(
      fmt::format("{}: {}", rule.args.schema().name, fmt::join(chosen.choices, ", ")));
  return chosen;
}

bool CandidateRounds::next() {
  forced_.clear();
  return ++round_ < most_candidates_;
}

std::vector<Tensor> place_all(const std::vector<Values>& inputs, const Trial& trial) {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    tensors.push_back(place(inputs[i], trial.layouts[i], trial.device));
  }
  return tensors;
}

std::vector<Tensor> call(const Case& test, const std::vector<Tensor>& operands) {
  Call call(test.op);
  call.args = test.arguments;
  for (int i = 0; i < std::ssize(operands); ++i) {
    // A parameter itself may not be written to.
    const bool is_copied = operands[i].requires_grad() && call.args.parameter_of(i).is_written;
    call.operands.push_back(is_copied ? operands[i].clone() : operands[i]);
  }
  const Tensors results = dispatch(call);
  return {results.begin(), results.end()};
}

void complete(Case& test) {
  const bool lacks_outputs = test.expected.outputs.empty();
  const bool lacks_gradients = !test.differentiated.empty() && test.expected.gradients.empty();
  if (test.must_be_refused || !(lacks_outputs || lacks_gradients)) return;
  const Trial one_rank{Layouts(test.inputs.size()), test.reference_device};
  if (lacks_outputs) test.expected.outputs = run(test, one_rank).outputs;
  if (!lacks_gradients) return;
  if (test.seeds.empty()) test.seeds = random_seeds(test.expected.outputs);
  test.expected.gradients = run(test, one_rank).gradients;
  check_against_finite_differences(test);
}

void replay(const Case& test, const Trial& trial) {
  if (test.must_be_refused) {
    try {
      run(test, trial);
    } catch (const Error&) {
      return;
    }
    fail("the call was accepted, but should be refused");
  }
  const Answer answer = run(test, trial);
  // Each rank has read its own replica, and the others' parts from the nearest that holds them.
  const bool has_same_bits = ranks_agree_on(hash_of(answer));
  judge(test, answer);
  require(has_same_bits, "replicas do not hold the same bits");
}

}  // namespace tessera::verify
