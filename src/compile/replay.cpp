#include "src/compile/replay.h"

#include <tessera/autograd.h>

#include "src/compile/fused_node.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"

namespace tessera::compiler {
namespace {

// A copy with the layout and the strides that the function has already seen.
Tensor as_promised(const Tensor& result, const Value& promised) {
  const Tensor placed = relayout(result, promised.spec->layout);
  Tensor kept = allocate_tensor(promised.spec, placed.impl().lineage, promised.strides);
  if (promised.spec->is_member(rank())) copy(kept.impl().local, placed.impl().local);
  kept.impl().edge = result.impl().edge;
  return kept;
}

class Replay {
 public:
  Replay(const Graph& graph, Trace& trace)
      : graph_(graph), calls_(trace.calls), tensors_(trace.tensors) {
    tensors_.resize(graph.values.size());
  }

  void run(const Schedule::Step& step) {
    const Operation& last = graph_.operations[step.group.members.back()];
    if (step.fusion) {
      on_behalf_of({step.fusion->name, calls_[last.call].caller.site},
                   [&] { run_fused(step.fusion); });
    } else if (last.is_move()) {
      on_behalf_of({"redistribute", calls_.back().caller.site},
                   [&] { run_moves(step.group.members); });
    } else {
      on_behalf_of(calls_[last.call].caller, [&] { run_alone(last); });
    }
    for (const int id : step.releases) tensors_[id] = {};
  }

 private:
  // Later steps use the very handle that the function holds, so that its views follow it.
  void settle(int id, Tensor result) {
    const Value& value = graph_.values[id];
    Tensor& promise = tensors_[id];
    if (value.is_held && !value.is_view &&
        (!same_spec(spec_of(result), value.spec) || result.impl().strides != value.strides)) {
      result = as_promised(result, value);
    }
    if (promise.defined()) result.impl().is_rank_local = promise.impl().is_rank_local;
    if (value.is_held) {
      promise.impl() = result.impl();
    } else {
      promise = std::move(result);
    }
  }

  void run_alone(const Operation& operation) {
    Recorded& recorded = calls_[operation.call];
    Call call(*operation.op);
    call.args = std::move(recorded.args);
    call.site = recorded.caller.site;
    for (const int id : operation.operands) call.operands.push_back(tensors_[id]);
    const GradMode mode(recorded.is_grad_enabled);
    Tensors results = dispatch(call);
    for (std::size_t i = 0; i < results.size(); ++i)
      settle(operation.results[i], std::move(results[i]));
  }

  void run_fused(const std::shared_ptr<const Fusion>& fusion) {
    SmallVector<Scalar, 16> scalars;
    for (const int call : fusion->calls) {
      const std::span<const Scalar> numbers = calls_[call].args.numbers();
      scalars.append(numbers.begin(), numbers.end());
    }
    SmallVector<Tensor, 8> inputs;
    SmallVector<Tensor, 8> sources;
    for (const int id : fusion->inputs) inputs.push_back(tensors_[id]);
    for (const int input : fusion->forward->sources) sources.push_back(inputs[input]);
    Tensors results = run_pass(fusion->forward, fusion->domain, sources, scalars);
    record_history(fusion, inputs, scalars, results);
    for (std::size_t i = 0; i < results.size(); ++i)
      settle(fusion->outputs[i], std::move(results[i]));
  }

  void run_moves(const std::vector<int>& moves) {
    Tensors sources;
    std::vector<Layout> layouts;
    for (const int move : moves) {
      const Operation& operation = graph_.operations[move];
      const Tensor& given = tensors_[operation.operands[0]];
      const Tensor resolved = resolved_copy(given);
      sources.push_back(resolved.defined() ? resolved : given);
      layouts.push_back(graph_.values[operation.results[0]].spec->layout);
    }
    Tensors results = relayout_all(sources, layouts, false);
    for (std::size_t i = 0; i < moves.size(); ++i) {
      const Operation& operation = graph_.operations[moves[i]];
      const TensorImpl& given = tensors_[operation.operands[0]].impl();
      const bool resolves = sources[i].layout().pending() && !layouts[i].pending();
      if (resolves && !graph_.values[operation.results[0]].is_held)
        given.derived().resolved = bare_alias(results[i].impl());
      // Gradients go straight to the original, in whatever layout they are made.
      results[i].impl().edge = given.edge;
      settle(operation.results[0], std::move(results[i]));
    }
  }

  const Graph& graph_;
  std::vector<Recorded>& calls_;
  std::vector<Tensor>& tensors_;
};

}  // namespace

void replay(const Schedule& schedule, Trace& trace) {
  Replay replay(schedule.graph, trace);
  for (const Schedule::Step& step : schedule.steps) replay.run(step);
}

}  // namespace tessera::compiler
