// The backward pass. Nodes run youngest first, which is an order that all ranks share.
#include <tessera/autograd.h>
#include <tessera/extend/node.h>
#include <tessera/factories.h>
#include <tessera/ops/pointwise.h>

#include <map>

#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

bool on_same_mesh(const Layout& a, const Layout& b) {
  return a.has_mesh() == b.has_mesh() && (!a.has_mesh() || a.mesh() == b.mesh());
}

// Pending sums add up locally, so a gradient that has many terms is reduced once.
void accumulate(Tensor& total, Tensor term) {
  if (!total.defined()) {
    total = std::move(term);
  } else if (same_spec(spec_of(total), spec_of(term))) {
    // Ranks may differ on who owns the memory, so they must make the same call either way.
    const Tensor sum = owns_storage_alone(total)
                           ? total
                           : allocate_tensor(spec_of(total), 0, total.impl().strides);
    total = add(total, std::move(term), {.out = sum});
    total.impl().strides = dense_strides(total.impl().strides, total.shape());
  } else {
    total = add(total, std::move(term));
  }
}

// The forward layout with pending axes replicated, or still pending for a node that lets them pass.
Tensor conform(Tensor gradient, const Spec& forward, bool takes_pending) {
  if (same_spec(gradient.impl().spec, forward) && !forward->layout.pending()) return gradient;
  Layout wanted = forward->layout.resolved();
  for (int axis = 0; takes_pending && axis < std::ssize(wanted.placements()); ++axis) {
    if (wanted.placements()[axis].is_replicate() &&
        gradient.layout().placements()[axis] == Partial()) {
      wanted = wanted.with(axis, Partial());
    }
  }
  return gradient.layout() == wanted ? gradient : relayout(gradient, wanted);
}

// Gradients for the user's hands: in their tensors' layouts, reduced together, row-major, and with
// memory of their own.
void finish(std::vector<Tensor>& gradients, const std::vector<Spec>& specs) {
  std::vector<Tensor> moving;
  std::vector<Layout> layouts;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Tensor& gradient = gradients[i];
    if (!gradient.defined()) continue;
    if (Layout wanted = specs[i]->layout.resolved(); gradient.layout() != wanted) {
      moving.push_back(gradient);
      layouts.push_back(std::move(wanted));
    } else if (!owns_storage_alone(gradient) || !gradient.impl().local.is_contiguous()) {
      gradient = relayout(gradient, wanted, false);
    } else {
      gradient.impl().strides = {};
    }
  }
  if (moving.empty()) return;
  Tensors moved = relayout_all(moving, layouts, false);
  Tensor* next = moved.begin();
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined() && gradients[i].layout() != specs[i]->layout.resolved())
      gradients[i] = std::move(*next++);
  }
}

class Engine {
 public:
  explicit Engine(const Caller& caller) : caller_(caller) {
    run_recorded("the backward pass began");
    unrecorded_.emplace(nullptr);
  }

  void seed(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds) {
    on_behalf_of(caller_, [&] {
      require(seeds.empty() || seeds.size() == outputs.size(), "got {} seeds for {} outputs",
              seeds.size(), outputs.size());
      for (std::size_t i = 0; i < outputs.size(); ++i)
        seed(outputs[i], seeds.empty() ? Tensor() : seeds[i]);
    });
  }

  // Runs every node that a gradient reaches. `observe` sees what has arrived at each, before it
  // runs. The node numbered `oldest`, and older ones, do not run and keep what they saved.
  template <class Observe>
  void run(const Observe& observe, std::optional<std::uint64_t> oldest = {}) {
    while (!waiting_.empty()) {
      Waiting entry = std::move(waiting_.extract(waiting_.begin()).mapped());
      observe(entry.node, entry.gradients);
      if (entry.node->is_leaf || entry.node->sequence <= oldest) continue;
      const Caller& forward = entry.node->caller;
      on_behalf_of({forward.op, forward.site, true},
                   [&] { run_node(*entry.node, entry.gradients); });
    }
  }

 private:
  struct Waiting {
    std::shared_ptr<Node> node;
    Tensors gradients;
  };

  // A wrapper's history is that of the tensor that it stands for.
  static Edge edge_of(const Tensor& output) {
    const GradMode recorded(true);
    return current(unwrapped(output)).edge;
  }

  void seed(const Tensor& output, const Tensor& given) {
    const Edge edge = edge_of(output);
    require(edge.node != nullptr,
            "this tensor has no history: nothing that it was made from requires gradients, or it "
            "was made under `NoGrad`");
    if (given.defined()) {
      require(given.shape() == output.shape(), "the seed has shape {}, but the tensor {}",
              given.shape(), output.shape());
      deliver(edge, unwrapped(given));
    } else {
      require(output.numel() == 1, "a tensor of shape {} needs a seed of that shape",
              output.shape());
      deliver(edge, unwrapped(ones_like(output)));
    }
  }

  void run_node(Node& node, Tensors& gradients) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined())
        gradients[i] = conform(std::move(gradients[i]), node.outputs[i], node.takes_pending);
    }
    Tensors leaving = node.apply(gradients);
    gradients.clear();
    for (std::size_t i = 0; i < leaving.size(); ++i) {
      if (leaving[i].defined() && node.next[i].node) deliver(node.next[i], std::move(leaving[i]));
    }
  }

  void deliver(const Edge& edge, Tensor gradient) {
    const TensorSpec& spec = *edge.node->outputs[edge.output];
    if (gradient.dtype() != spec.dtype) gradient = convert(gradient, spec.dtype);
    if (!on_same_mesh(gradient.layout(), spec.layout))
      gradient = relayout(gradient, spec.layout.resolved());
    // Nothing writes through a gradient, so a view may let go of its base.
    if (gradient.impl().view) gradient = bare_alias(current(gradient));
    Waiting& entry = waiting_[edge.node->sequence];
    if (!entry.node) entry = {edge.node, Tensors(edge.node->outputs.size())};
    accumulate(entry.gradients[edge.output], std::move(gradient));
  }

  Caller caller_;
  NoGrad no_grad_;
  std::optional<RecordingScope> unrecorded_;
  std::map<std::uint64_t, Waiting, std::greater<>> waiting_;
};

}  // namespace

void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds, CallSite site) {
  const Caller caller{"backward", site};
  Engine engine(caller);
  engine.seed(outputs, seeds);
  std::vector<std::shared_ptr<Leaf>> leaves;
  std::vector<Tensor> gradients;
  std::vector<Spec> specs;
  engine.run([&](const std::shared_ptr<Node>& node, Tensors& arrived) {
    if (!node->is_leaf) return;
    leaves.push_back(std::static_pointer_cast<Leaf>(node));
    gradients.push_back(std::move(arrived[0]));
    specs.push_back(node->outputs[0]);
  });
  on_behalf_of(caller, [&] {
    finish(gradients, specs);
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      Tensor& total = leaves[i]->grad;
      total = total.defined() ? add_(total, gradients[i]) : std::move(gradients[i]);
    }
  });
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& seeds, CallSite site) {
  const Caller caller{"grad", site};
  std::multimap<const Node*, std::size_t> wanted;
  std::vector<Spec> specs;
  std::uint64_t oldest = UINT64_MAX;
  for (const Tensor& input : inputs) {
    require(input.requires_grad(), "grad: input {} does not require gradients ({})", specs.size(),
            site);
    wanted.emplace(current(input).edge.node.get(), specs.size());
    specs.push_back(input.impl().spec);
    oldest = std::min(oldest, input.impl().edge.node->sequence);
  }
  Engine engine(caller);
  engine.seed(outputs, seeds);
  std::vector<Tensor> gradients(inputs.size());
  engine.run(
      [&](const std::shared_ptr<Node>& node, const Tensors& arrived) {
        for (auto [entry, end] = wanted.equal_range(node.get()); entry != end; ++entry) {
          gradients[entry->second] =
              node->gradient_of(inputs[entry->second].impl().edge.output, arrived);
        }
      },
      oldest);
  on_behalf_of(caller, [&] { finish(gradients, specs); });
  return gradients;
}

void Tensor::backward(const Tensor& seed, CallSite site) const {
  tessera::backward({*this}, {seed}, site);
}

}  // namespace tessera
