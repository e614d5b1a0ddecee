#include "src/compile/replay.h"

#include <tessera/autograd.h>
#include <tessera/extend/backward.h>

#include "src/compile/fused_node.h"
#include "src/compile/lead.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"
#include "src/ops/distribution.h"

namespace tessera::compiler {
namespace {

// The stride of a dimension of size 1 means nothing.
bool lies_as_promised(const Tensor& result, const Value& promised) {
  const Dims& strides = result.impl().strides;
  if (!same_spec(spec_of(result), promised.spec) || strides.size() != promised.strides.size())
    return false;
  for (int dim = 0; dim < strides.rank(); ++dim) {
    if (strides[dim] != promised.strides[dim] && result.size(dim) != 1) return false;
  }
  return true;
}

// A copy with the layout and the strides that the function has already seen.
Tensor as_promised(const Tensor& result, const Value& promised) {
  const Tensor placed = relayout(result, promised.spec->layout);
  Tensor kept = allocate_tensor(promised.spec, placed.impl().lineage, promised.strides);
  if (promised.spec->is_member(rank())) copy(kept.impl().local, placed.impl().local);
  kept.impl().edge = result.impl().edge;
  return kept;
}

// Gives a result that was made without dispatching its call the history that the call would have.
void add_history(const Call& call, const Tensor& result) {
  Inputs inputs;
  for (const Tensor& operand : call.operands) inputs.push_back(&current(operand));
  Backward::record(call, inputs, find_plan(call, inputs), {result});
}

// The same memory as a stretch of a dimension that is not split, and no view of it.
Tensor stretch_of(const Tensor& whole, int dim, std::int64_t start, Spec spec) {
  const Array& local = whole.impl().local;
  Array part = spec->is_member(rank()) ? local.narrow(dim, start, spec->shape[dim]) : local;
  return make_tensor(std::move(spec), std::move(part), 0);
}

class Replay {
 public:
  Replay(const Schedule& schedule, Trace& trace)
      : schedule_(schedule),
        graph_(schedule.graph),
        calls_(trace.calls),
        tensors_(trace.tensors),
        junctions_(schedule.junctions.size()) {
    tensors_.resize(graph_.values.size());
  }

  void run(const Schedule::Step& step) {
    const Operation& last = graph_.operations[step.group.members.back()];
    const Recorded& recorded = last.call < 0 ? calls_.back() : calls_[last.call];
    const Caller& caller = recorded.caller;
    const QueuesScope as_called(last.call < 0 ? this_thread_queues : recorded.queues.get());
    if (step.group.lead >= 0) {
      run_led(step, caller.site);
    } else if (step.fusion) {
      on_behalf_of({step.fusion->name, caller.site}, [&] { run_fused(step.fusion); });
    } else if (last.is_move()) {
      on_behalf_of({"redistribute", caller.site}, [&] { run_moves(step.group.members); });
    } else {
      on_behalf_of(caller, [&] { step.is_assembled ? assemble(last) : run_alone(last); });
    }
    for (const int id : step.releases) tensors_[id] = {};
  }

 private:
  // Later steps use the very handle that the function holds, so that its views follow it.
  void settle(int id, Tensor result) {
    const Value& value = graph_.values[id];
    Tensor& promise = tensors_[id];
    if (value.is_held && !value.is_view) {
      if (!lies_as_promised(result, value)) result = as_promised(result, value);
      result.impl().strides = value.strides;
    }
    if (promise.defined()) result.impl().is_rank_local = promise.impl().is_rank_local;
    if (value.is_held) {
      promise.impl() = result.impl();
    } else {
      promise = std::move(result);
    }
  }

  // Views have no scalars, and passes make new ones from one call.
  Call call_of(const Operation& operation) {
    Recorded& recorded = calls_[operation.call];
    Call call(*operation.op);
    if (operation.is_view()) {
      call.args = *operation.args;
    } else {
      call.args = std::move(recorded.args);
    }
    call.site = recorded.caller.site;
    for (const int id : operation.operands) call.operands.push_back(tensors_[id]);
    return call;
  }

  void run_alone(const Operation& operation) {
    Call call = call_of(operation);
    const GradMode mode(calls_[operation.call].is_grad_enabled);
    Tensors results = dispatch(call);
    join_junction(operation, results[0]);
    for (std::size_t i = 0; i < results.size(); ++i)
      settle(operation.results[i], std::move(results[i]));
  }

  void join_junction(const Operation& product, const Tensor& result) {
    if (product.junction < 0) return;
    const Factors factors = *Factors::of(graph_, product);
    std::shared_ptr<Junction>& junction = junctions_[product.junction];
    if (!junction) {
      junction = std::make_shared<Junction>(tensors_[product.operands[factors.rows]],
                                            schedule_.junctions[product.junction]);
    }
    Junction::join(junction, factors, result);
  }

  void run_led(const Schedule::Step& step, const CallSite& site) {
    const Operation& operation = graph_.operations[step.group.lead];
    const int id = operation.results[0];
    const Value& value = graph_.values[id];
    const std::vector<int>& inputs = step.fusion->inputs;
    const auto input = std::find(inputs.begin(), inputs.end(), id) - inputs.begin();
    const bool is_kept = value.is_held || step.fusion->is_saved[input];
    Call call = call_of(operation);
    Lead lead(call, value.spec, is_kept);
    if (value.requires_grad) {
      on_behalf_of(calls_[operation.call].caller, [&] {
        add_history(call, lead.result());
        join_junction(operation, lead.result());
      });
    }
    Tensor promise = std::exchange(tensors_[id], lead.result());
    on_behalf_of({step.fusion->name, site},
                 [&] { run_fused(step.fusion, is_kept ? lead.result() : Tensor()); });
    tensors_[id] = std::move(promise);
    if (is_kept) settle(id, lead.result());
  }

  // `kept` needs its values afterwards, even if the group does not read them.
  void run_fused(const std::shared_ptr<const Fusion>& fusion, const Tensor& kept = {}) {
    SmallVector<Scalar, 16> scalars;
    for (const int call : fusion->calls) {
      const std::span<const Scalar> numbers = calls_[call].args.numbers();
      scalars.append(numbers.begin(), numbers.end());
    }
    SmallVector<Tensor, 8> inputs;
    SmallVector<Tensor, 8> sources;
    for (const int id : fusion->inputs) inputs.push_back(tensors_[id]);
    for (const int input : fusion->forward->sources) sources.push_back(inputs[input]);
    Tensors results =
        run_pass(fusion->forward, fusion->domain, sources, scalars, homes_of(*fusion));
    if (kept.defined()) current(kept);
    record_history(fusion, inputs, scalars, results);
    for (std::size_t i = 0; i < fusion->outputs.size(); ++i)
      settle(fusion->outputs[i], std::move(results[i]));
  }

  // Nothing unless some output has a home, and then a place for each.
  Out homes_of(const Fusion& fusion) {
    Out out;
    const auto has_home = [&](int id) { return graph_.values[id].home.whole >= 0; };
    if (std::none_of(fusion.outputs.begin(), fusion.outputs.end(), has_home)) return out;
    for (const int id : fusion.outputs) {
      const Value& value = graph_.values[id];
      const Home& home = value.home;
      if (has_home(id) && !wholes_.contains(home.whole))
        wholes_[home.whole] = allocate_tensor(graph_.values[home.whole].spec, 0);
      out.tensors.push_back(has_home(id)
                                ? stretch_of(wholes_[home.whole], home.dim, home.start, value.spec)
                                : allocate_tensor(value.spec, 0, value.strides));
    }
    return out;
  }

  // Copies the pieces of a `cat` that are not yet in their places.
  void assemble(const Operation& cat) {
    const Call call = call_of(cat);
    const int id = cat.results[0];
    Tensor whole = std::move(wholes_.extract(id).mapped());
    const TensorSpec& spec = *spec_of(whole);
    const int dim = wrap_dim(call.args.integer("dim"), spec.rank());
    std::int64_t start = 0;
    for (std::size_t i = 0; i < cat.operands.size(); ++i) {
      Tensor piece = call.operands[i];
      if (piece.numel() == 0) continue;
      if (graph_.values[cat.operands[i]].home.whole != id) {
        const NoGrad no_grad;
        const Spec part = make_spec(piece.shape(), spec.dtype, cat.wanted[i]->layout, spec.device);
        piece = stretch_of(whole, dim, start, part).copy_(piece);
      }
      whole.impl().lineage = mix(whole.impl().lineage, piece.impl().lineage);
      start += piece.size(dim);
    }
    if (graph_.values[id].requires_grad) add_history(call, whole);
    settle(id, std::move(whole));
  }

  void run_moves(const std::vector<int>& moves) {
    Tensors sources;
    std::vector<Layout> layouts;
    for (const int move : moves) {
      const Operation& operation = graph_.operations[move];
      const Tensor& given = tensors_[operation.operands[0]];
      const Tensor resolved = operation.call < 0 ? resolved_copy(given) : Tensor();
      sources.push_back(resolved.defined() ? resolved : given);
      layouts.push_back(graph_.values[operation.results[0]].spec->layout);
    }
    Tensors results = relayout_all(sources, layouts, false);
    for (std::size_t i = 0; i < moves.size(); ++i) {
      const Operation& operation = graph_.operations[moves[i]];
      if (operation.call >= 0) {
        const GradMode mode(calls_[operation.call].is_grad_enabled);
        settle(operation.results[0], finish_move(results[i], sources[i]));
        continue;
      }
      const TensorImpl& given = tensors_[operation.operands[0]].impl();
      const bool resolves = sources[i].layout().pending() && !layouts[i].pending();
      if (resolves && !graph_.values[operation.results[0]].is_held)
        given.derived().resolved = bare_alias(results[i].impl());
      // Gradients go straight to the original, in whatever layout they are made.
      results[i].impl().edge = given.edge;
      settle(operation.results[0], std::move(results[i]));
    }
  }

  const Schedule& schedule_;
  const Graph& graph_;
  std::vector<Recorded>& calls_;
  std::vector<Tensor>& tensors_;
  std::vector<std::shared_ptr<Junction>> junctions_;
  // The results of `cat`s that have some of their pieces.
  std::map<int, Tensor> wholes_;
};

}  // namespace

void replay(const Schedule& schedule, Trace& trace) {
  Replay replay(schedule, trace);
  for (const Schedule::Step& step : schedule.steps) replay.run(step);
}

}  // namespace tessera::compiler
