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

// Parts do not become terms of a pending sum, which would fill each up with zeros.
bool would_pad(const Layout& from, const Layout& to) {
  for (int axis = 0; axis < std::ssize(to.placements()); ++axis) {
    if (from.placements()[axis].is_shard() && to.placements()[axis].is_pending() &&
        to.mesh().size(axis) > 1)
      return true;
  }
  return false;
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

bool adds_into(const TensorSpec& term, const TensorSpec& other) {
  return estimate_redistribution(term, other).collectives == 0 &&
         !would_pad(term.layout, other.layout);
}

Meeting cheapest_meeting(std::span<const Spec> terms, const TensorSpec& home) {
  const Layout end =
      home.layout.has_mesh() ? home.layout.resolved() : Layout::replicated(terms[0]->layout.mesh());
  const auto meeting_at = [&](const Layout& layout) {
    const Spec sum = with_layout(*terms[0], layout);
    Meeting meeting = {layout, estimate_redistribution(*sum, *with_layout(*sum, end))};
    for (const Spec& term : terms) meeting.traffic += estimate_redistribution(*term, *sum);
    return meeting;
  };
  Meeting best = meeting_at(end);
  for (const Spec& term : terms) {
    const auto pads = [&](const Spec& each) { return would_pad(each->layout, term->layout); };
    if (std::any_of(terms.begin(), terms.end(), pads)) continue;
    Meeting other = meeting_at(term->layout);
    if (other.traffic.bytes_received < best.traffic.bytes_received) best = std::move(other);
  }
  return best;
}

Tensor add_up(Tensors terms, const TensorSpec& home) {
  SmallVector<Spec, 4> specs;
  bool share_mesh = true;
  for (const Tensor& term : terms) {
    specs.push_back(spec_of(term));
    share_mesh &= on_same_mesh(term.layout(), terms[0].layout());
  }
  const Layout layout = share_mesh ? cheapest_meeting(specs, home).layout : home.layout.resolved();
  Tensor total;
  for (Tensor& term : terms) {
    Tensor arrived = moved(std::exchange(term, {}), layout);
    accumulate(total, std::move(arrived));
  }
  return total;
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
