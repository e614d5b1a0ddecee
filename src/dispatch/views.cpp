#include "src/dispatch/views.h"

#include <tessera/autograd.h>
#include <tessera/extend/node.h>

#include "src/dispatch/mode_stack.h"
#include "src/dispatch/plan.h"
#include "src/dispatch/tensor_impl.h"
#include "src/layout/hash.h"

namespace tessera {
namespace {

using Link = ViewOrigin::Link;

Box whole_box(const Shape& shape) { return {Dims(shape.size()), shape}; }

}  // namespace

Tensor ViewStep::replay(const Tensor& base) const {
  Call call(*op);
  call.args = *args;
  call.operands.push_back(base);
  const ModeDepth unseen(0);
  return dispatch(call)[output];
}

const Tensor& ViewOrigin::base() const {
  const Tensor* tensor = &parent;
  while (tensor->impl().generation > parent_generation) tensor = &tensor->impl().view->parent;
  return *tensor;
}

std::optional<Array> view_on_one_rank(const Call& call, const TensorImpl& base, const Shape& shape,
                                      int index) {
  const TensorSpec& from = *base.spec;
  const Array whole = Array::without_data(from.shape, strides_of(base), from.dtype, from.device);
  return call.op.implementation.view(
      call.args, {whole, from.shape, whole_box(from.shape), whole_box(shape), index});
}

Tensors make_views(const Call& call, const Plan& plan, const Array& input, std::uint64_t lineage) {
  const Implementation& op = call.op.implementation;
  const Tensor& parent = call.operands[0];
  const TensorImpl& base = parent.impl();
  const TensorSpec& from = *base.spec;
  const bool reduces = plan.chosen.new_pending > 0;
  const bool follows_source = base.view && base.view->parent.defined();
  const Storage* source = follows_source ? base.view->source : base.local.storage().get();
  const auto args = std::make_shared<const Arguments>(call.args);

  Tensors results;
  for (const Spec& spec : plan.chosen.outputs) {
    const int index = static_cast<int>(results.size());
    const std::optional<Array> on_one_rank = view_on_one_rank(call, base, spec->shape, index);
    std::optional<Array> local;
    if (!plan.is_member) {
      local = input;
    } else if (from.numel() == 0) {
      const Shape& shape = plan.output_boxes[index].shape;
      local = base.local.as_strided(shape, row_major_strides(shape));
    } else if (on_one_rank && !reduces) {
      local = op.view(call.args,
                      {input, from.shape, plan.input_boxes[0], plan.output_boxes[index], index});
    }
    if (!local) {
      before_reading(input);
      local.emplace(plan.output_boxes[index].shape, spec->held, spec->device);
      const Array* from_array = &input;
      const Array* to_array = &*local;
      LocalCall copying(call.args, plan, {&from_array, 1}, {&to_array, 1}, lineage);
      op.kernel(call.args, copying);
    }
    const bool has_moved = from.numel() > 0 && (reduces || plan.moves_view);
    const Link link = !on_one_rank ? Link::snapshot : has_moved ? Link::moved : Link::alias;
    TensorImpl& result =
        results.emplace_back(make_tensor(spec, *std::move(local), mix(lineage, index))).impl();
    if (on_one_rank && !on_one_rank->is_contiguous()) result.strides = on_one_rank->strides();
    result.view =
        std::make_shared<ViewOrigin>(ViewOrigin{{&call.op, args, index},
                                                link,
                                                base.spec,
                                                link == Link::snapshot ? Tensor() : parent,
                                                source,
                                                source->version,
                                                is_grad_enabled(),
                                                base.generation});
  }
  return results;
}

void change_shape_in_place(const Call& call) {
  run_recorded("a shape changed in place");
  TensorImpl& self = current(call.operands[0]);
  require(call.op.implementation.has_in_place_form && call.out.size() == 1 &&
              &call.out[0].impl() == &self,
          "its result is a view, so it takes no 'out'");
  require(!self.edge.node || !self.edge.node->is_leaf, "a parameter's shape cannot change");
  const Tensor before(std::make_shared<TensorImpl>(self));
  const GradMode keeps_history(true);
  const Tensor view =
      ViewStep{&call.op, std::make_shared<const Arguments>(call.args), 0}.replay(before);
  self = view.impl();
  self.generation = before.impl().generation + 1;
}

void catch_up(TensorImpl& view) {
  ViewOrigin& origin = *view.view;
  const TensorImpl& parent = current(origin.base());
  const bool is_parameter = view.edge.node && view.edge.node->is_leaf;
  const bool takes_history = origin.carries_history && parent.edge.node && !is_parameter;
  if (takes_history || origin.link == Link::moved ||
      view.local.storage() != parent.local.storage()) {
    const GradMode mode(takes_history);
    const Tensor fresh = origin.step.replay(origin.base());
    view.local = fresh.impl().local;
    if (takes_history) view.edge = fresh.impl().edge;
  }
  view.cache.reset();
  view.is_rank_local |= parent.is_rank_local;
  origin.version = origin.source->version;
}

const ViewOrigin* copy_in_chain(const TensorImpl& tensor) {
  for (const TensorImpl* step = &tensor; step->view; step = &step->view->base().impl()) {
    const ViewOrigin& origin = *step->view;
    if (origin.link != Link::alias || step->local.storage() != origin.base().impl().local.storage())
      return &origin;
  }
  return nullptr;
}

// One by one, so that a long chain of views cannot overflow the stack.
void TensorImpl::release_bases() {
  if (view.use_count() > 1) return;
  Tensor base = std::move(view->parent);
  while (base.is_only_handle() && base.impl().view.use_count() == 1) {
    base = Tensor(std::move(base.impl().view->parent));
  }
}

}  // namespace tessera
