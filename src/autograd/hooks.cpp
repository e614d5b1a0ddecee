#include "src/autograd/hooks.h"

#include <tessera/gradients.h>
#include <tessera/ops/pointwise.h>

#include <list>

#include "src/autograd/buffer.h"
#include "src/dispatch/leaf.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/layout/late_caller.h"

namespace tessera {

struct Hooks {
  struct Hook {
    int output;
    std::function<Tensor(const Tensor&)> function;
  };

  // Stands for the moment after a parameter's `grad()` has been added to.
  static constexpr int kAccumulated = -1;

  // Weak, so that a hook may remove itself or another while they run.
  std::vector<std::weak_ptr<Hook>> on(int output) {
    const std::lock_guard lock(mutex);
    std::vector<std::weak_ptr<Hook>> found;
    for (const std::shared_ptr<Hook>& hook : all) {
      if (hook->output == output) found.push_back(hook);
    }
    return found;
  }

  std::mutex mutex;
  std::list<std::shared_ptr<Hook>> all;
};

namespace {

HookHandle add_hook(Node& node, Hooks::Hook hook) {
  if (!node.hooks) node.hooks = std::make_shared<Hooks>();
  const std::lock_guard lock(node.hooks->mutex);
  const std::weak_ptr added =
      node.hooks->all.emplace_back(std::make_shared<Hooks::Hook>(std::move(hook)));
  return HookHandle([owner = std::weak_ptr(node.hooks), added] {
    const std::shared_ptr<Hooks> hooks = owner.lock();
    const std::shared_ptr<Hooks::Hook> removed = added.lock();
    if (!hooks || !removed) return;
    const std::lock_guard removing(hooks->mutex);
    hooks->all.remove(removed);
  });
}

// The user's ops speak with their own names and lines.
Tensor call(const std::weak_ptr<Hooks::Hook>& hook, const Tensor& gradient) {
  const std::shared_ptr<Hooks::Hook> alive = hook.lock();
  const SuspendCaller suspended;
  return alive ? alive->function(gradient) : Tensor();
}

Tensor in_place_of(const Tensor& gradient, Tensor given) {
  given = unwrapped(std::move(given));
  require(given.shape() == gradient.shape() && is_floating(given.dtype()) &&
              given.device() == gradient.device(),
          "a hook answered the gradient {} on {} with {} on {}", *spec_of(gradient),
          gradient.device(), *spec_of(given), given.device());
  given = given.to(gradient.dtype());
  // The copy has no history unless a graph is being recorded.
  return inheriting(relayout(given, gradient.layout()), given);
}

}  // namespace

Tensor run_hooks(Node& node, int output, Tensor gradient) {
  for (const std::weak_ptr<Hooks::Hook>& hook : node.hooks->on(output)) {
    const std::uint64_t version = gradient.impl().version();
    Tensor given = call(hook, gradient);
    require(gradient.impl().version() == version,
            "a hook wrote to a gradient, which other tensors may share: return a new one instead");
    if (given.defined()) gradient = in_place_of(gradient, std::move(given));
  }
  return gradient;
}

// Later outputs may have been computed from earlier ones.
void run_hooks(Node& node, Tensors& arrived) {
  auto* chained = dynamic_cast<ChainedOutputs*>(&node);
  if (chained != nullptr) chained->replaced = 0;
  for (int output = static_cast<int>(arrived.size()) - 1; output >= 0; --output) {
    if (node.hooks->on(output).empty()) continue;
    Tensor& own = arrived[output];
    if (own.defined()) own = conform(std::move(own), node.outputs[output], false);
    Tensor whole = node.gradient_of(output, arrived);
    if (!whole.defined()) continue;
    whole = conform(std::move(whole), node.outputs[output], false);
    Tensor changed = run_hooks(node, output, whole);
    if (&changed.impl() == &whole.impl()) continue;
    own = std::move(changed);
    if (chained != nullptr) chained->replaced |= std::uint64_t{1} << output;
  }
}

void announce_accumulated(Node& parameter) {
  for (const std::weak_ptr<Hooks::Hook>& hook : parameter.hooks->on(Hooks::kAccumulated))
    call(hook, {});
}

HookHandle register_hook(const Tensor& tensor, std::function<Tensor(const Tensor&)> hook) {
  require(hook != nullptr, "register_hook: the hook is empty");
  require(tensor.requires_grad(), "register_hook: {} does not require gradients", *spec_of(tensor));
  const Edge& edge = up_to_date(tensor).edge;
  return add_hook(*edge.node, {edge.output, std::move(hook)});
}

HookHandle register_post_accumulate_grad_hook(const Tensor& parameter,
                                              std::function<void(const Tensor&)> hook) {
  require(hook != nullptr, "register_post_accumulate_grad_hook: the hook is empty");
  Leaf* leaf = leaf_of(up_to_date(parameter));
  require(leaf != nullptr,
          "register_post_accumulate_grad_hook: {} is not a parameter; use `register_hook`",
          *spec_of(parameter));
  // The parameter owns its hooks, so they must not own it.
  return add_hook(*leaf, {Hooks::kAccumulated, [watched = parameter.weak_handle(),
                                                hook = std::move(hook)](const Tensor&) {
                            if (auto alive = watched.lock()) hook(Tensor(std::move(alive)));
                            return Tensor();
                          }});
}

}  // namespace tessera
