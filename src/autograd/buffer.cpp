#include "src/autograd/buffer.h"

#include <tessera/autograd.h>
#include <tessera/ops/pointwise.h>

#include "src/dispatch/movement.h"

namespace tessera {
namespace {

Tensor moved(const Tensor& gradient, const Layout& layout) {
  return gradient.layout() == layout ? gradient : inheriting(relayout(gradient, layout), gradient);
}

bool is_writable(const Tensor& buffer) {
  return owns_storage_alone(buffer) && !buffer.impl().edge.node;
}

}  // namespace

bool on_same_mesh(const Layout& a, const Layout& b) {
  return a.has_mesh() == b.has_mesh() && (!a.has_mesh() || a.mesh() == b.mesh());
}

Tensor inheriting(Tensor copy, const Tensor& original) {
  if (is_grad_enabled()) {
    record_step(
        copy, {original}, [](const Tensor& gradient) { return Tensors{gradient}; }, true);
  }
  return copy;
}

void accumulate(Tensor& total, Tensor term) {
  if (!total.defined()) {
    total = std::move(term);
    return;
  }
  if (is_grad_enabled() || !same_spec(spec_of(total), spec_of(term))) {
    total = add(total, term);
    return;
  }
  // Ranks may differ on who owns the memory, so they make the same call, and get the same strides,
  // wherever the sum goes.
  const Dims strides = dense_strides(total.impl().strides, total.shape());
  const Tensor sum = is_writable(total) ? total
                     : is_writable(term) && term.impl().strides == strides
                         ? term
                         : allocate_tensor(spec_of(total), 0, strides);
  total = add(total, term, {.out = sum});
  total.impl().strides = strides;
}

void accumulate(Tensor& total, Tensor term, const TensorSpec& home) {
  if (total.defined() && !on_same_mesh(total.layout(), term.layout())) {
    total = moved(total, home.layout.resolved());
    term = moved(term, home.layout.resolved());
  }
  accumulate(total, std::move(term));
}

Tensor conform(Tensor gradient, const Spec& forward, bool takes_pending) {
  if (same_spec(gradient.impl().spec, forward) && !forward->layout.pending()) return gradient;
  Layout wanted = forward->layout.resolved();
  for (int axis = 0; takes_pending && axis < std::ssize(wanted.placements()); ++axis) {
    if (wanted.placements()[axis].is_replicate() &&
        gradient.layout().placements()[axis] == Partial()) {
      wanted = wanted.with(axis, Partial());
    }
  }
  return moved(gradient, wanted);
}

Tensor owned(Tensor gradient) {
  if (!owns_storage_alone(gradient) || !gradient.impl().local.is_contiguous())
    return inheriting(relayout(gradient, gradient.layout(), false), gradient);
  gradient.impl().strides = {};
  return gradient;
}

}  // namespace tessera
