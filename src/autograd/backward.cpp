// The two public ways into the engine.
#include <tessera/autograd.h>

#include "src/autograd/buffer.h"
#include "src/autograd/engine.h"
#include "src/autograd/hooks.h"
#include "src/autograd/parameters.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

// Each step speaks for itself: a node's errors name its op, and the rest this call.
template <class Step>
void run_turns(Engine& engine, const Caller& caller, const Step& step) {
  while (!engine.is_done()) {
    Engine::Turn turn = on_behalf_of(caller, [&] {
      Engine::Turn next = engine.next();
      step(next);
      return next;
    });
    if (!turn.node->is_leaf) engine.run(turn);
  }
}

void run_backward(std::span<const Tensor> outputs, std::span<const Tensor> seeds,
                  const BackwardOptions& options, CallSite site) {
  const Caller caller{"backward", site};
  Engine engine(options);
  Deposits deposits(options.bucket_bytes);
  on_behalf_of(caller, [&] { engine.seed(outputs, seeds); });
  run_turns(engine, caller, [&](Engine::Turn& turn) {
    if (turn.node->is_leaf) deposits.add(turn.node, std::move(turn.gradients[0]));
    deposits.advance();
  });
  on_behalf_of(caller, [&] { deposits.finish(); });
}

}  // namespace

void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
              const BackwardOptions& options, CallSite site) {
  run_backward(outputs, seeds, options, site);
}

void Tensor::backward(const Tensor& seed, const BackwardOptions& options, CallSite site) const {
  run_backward({this, 1}, {&seed, 1}, options, site);
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& seeds, const BackwardOptions& options,
                         CallSite site) {
  const Caller caller{"grad", site};
  Engine engine(options);
  SmallVector<Edge, 4> edges;
  SmallVector<Engine::Target, 4> targets;
  for (const Tensor& input : inputs) {
    const int position = static_cast<int>(edges.size());
    require(input.requires_grad(), "grad: input {} does not require gradients ({})", position,
            site);
    targets.push_back({edges.emplace_back(up_to_date(input).edge).node->sequence, position});
  }
  std::sort(targets.begin(), targets.end());
  on_behalf_of(caller, [&] {
    Tensors ends;
    for (const Tensor& output : outputs) ends.push_back(Engine::standing_for(output));
    engine.restrict_to(targets, ends);
    engine.seed(ends, seeds);
  });

  std::vector<Tensor> gradients(inputs.size());
  Buckets buckets(options.bucket_bytes, [&](const Edge& to, int position, Tensor gradient) {
    if (to.node->is_leaf && to.node->hooks)
      gradient = owned(run_hooks(*to.node, 0, std::move(gradient)));
    gradients[position] = std::move(gradient);
  });
  run_turns(engine, caller, [&](Engine::Turn& turn) {
    const Engine::Target own{turn.node->sequence};
    for (auto [entry, end] = std::equal_range(targets.begin(), targets.end(), own); entry != end;
         ++entry) {
      const Edge& edge = edges[entry->position];
      Tensor gradient = turn.node->gradient_of(edge.output, turn.gradients);
      if (turn.node->is_leaf && entry + 1 == end) turn.gradients.clear();
      if (gradient.defined()) buckets.add(edge, entry->position, std::move(gradient));
    }
    buckets.advance();
  });
  on_behalf_of(caller, [&] { buckets.finish(); });
  return gradients;
}

}  // namespace tessera
