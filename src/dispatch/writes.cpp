#include "src/dispatch/writes.h"

#include <tessera/autograd.h>
#include <tessera/extend/node.h>

#include "src/array/elementwise.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/snapshot.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"

namespace tessera {
namespace {

// The tensor that a chain of aliases starts from.
const Tensor& root_of(const Tensor& tensor) {
  const Tensor* root = &tensor;
  while (root->impl().view) root = &root->impl().view->base();
  return *root;
}

bool is_parameter(const Tensor& tensor) {
  const Edge& edge = tensor.impl().edge;
  return edge.node && edge.node->is_leaf;
}

// Whether history leads from the root to this view. It does not if a step was taken without.
bool shares_history_with_root(const Tensor& tensor) {
  for (const TensorImpl* step = &tensor.impl(); step->view; step = &step->view->base().impl()) {
    if (!step->view->carries_history) return false;
  }
  return true;
}

// The base's gradient goes to the value where the view lies, and to the old base elsewhere.
void record_write_through_view(const Tensor& view, const Tensor& value) {
  std::vector<ViewStep> steps;
  for (const TensorImpl* step = &view.impl(); step->view; step = &step->view->base().impl()) {
    steps.push_back(step->view->step);
  }
  const auto take_view = [steps](Tensor base) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) base = step->replay(base);
    return base;
  };
  const Tensor& root = root_of(view);
  record_step(
      root, {root, value}, [take_view, strides = root.impl().strides](const Tensor& gradient) {
        const TensorSpec& spec = *gradient.impl().spec;
        const Tensor is_written =
            allocate_tensor(make_spec(spec.shape, boolean, spec.layout, spec.device), 0, strides);
        take_view(is_written.fill_(false)).fill_(true);
        return Tensors{find_op("masked_fill")(gradient, is_written, 0), take_view(gradient)};
      });
}

}  // namespace

void refuse_write_to_copy(const TensorImpl& target) {
  const ViewOrigin* copy = copy_in_chain(target);
  if (copy == nullptr) return;
  const char* cause = copy->step.args == nullptr ? "did not share its wrapper's memory"
                      : copy->link == ViewOrigin::Link::moved
                          ? "could not leave each rank's part where it was"
                          : "had strides that allow no view";
  fail(
      "this tensor is a copy, so a write would not reach its base: `{}` of {} {}. Write to the "
      "original, or clone() this one first",
      copy->step.op->name(), *copy->parent_spec, cause);
}

void check_writable(const Tensor& target) {
  run_recorded("a tensor was written to");
  const TensorImpl& impl = current(target);
  before_writing(impl.local);
  Snapshot::move_out_of(*impl.local.storage());
  refuse_write_to_copy(impl);
  for (int dim = 0; dim < impl.strides.rank(); ++dim) {
    require(impl.strides[dim] != 0 || impl.spec->shape[dim] <= 1,
            "this tensor is expanded along dimension {}, so its elements share memory: clone() it "
            "first",
            dim);
  }
  if (!is_grad_enabled()) return;
  const Tensor& root = root_of(target);
  require(!is_parameter(target) && !is_parameter(root),
          "a parameter, or a view of one, cannot be written to while ops are recorded: do it under "
          "`NoGrad`");
}

void check_fits(const TensorSpec& result, const Tensor& target) {
  require(result.shape == target.shape(),
          "the result has shape {}, and cannot be written to a tensor of shape {}", result.shape,
          target.shape());
  const DType to = target.dtype();
  require(
      is_floating(to) || (!is_floating(result.dtype) && (to != boolean || result.dtype == boolean)),
      "the result is {}, and cannot be written to a tensor of {}", result.dtype, to);
  require(result.device == target.device(),
          "the result is on {}, and cannot be written to a tensor on {}", result.device,
          target.device());
}

bool write_is_recorded(const Tensor& target) {
  return is_grad_enabled() && root_of(target).impl().edge.node;
}

void note_write(const Tensor& target, std::uint64_t lineage, bool is_rank_local) {
  TensorImpl& impl = target.impl();
  ++impl.local.storage()->version;
  impl.lineage = lineage;
  impl.is_rank_local |= is_rank_local;
  if (!impl.view) return;
  TensorImpl& root = root_of(target).impl();
  root.lineage = mix(root.lineage, lineage);
  root.is_rank_local |= is_rank_local;
}

void write(const Tensor& target, const Tensor& value) {
  TensorImpl& impl = target.impl();
  const TensorSpec& spec = *impl.spec;
  const TensorSpec& given = *current(value).spec;
  const bool is_recorded =
      write_is_recorded(target) || (is_grad_enabled() && value.impl().edge.node);
  require(
      !is_recorded || shares_history_with_root(target),
      "this view was taken under `NoGrad`, so a recorded write to it would not reach its base's "
      "history: take the view and write in the same mode");

  // Parts that were rounded one by one would not add up to the rounded sum.
  const bool keeps_parts = given.dtype == spec.dtype && given.held == spec.held &&
                           given.layout.pending() == spec.layout.pending();
  const Tensor placed =
      relayout(convert(keeps_parts ? value : resolve(value), spec.dtype), spec.layout);
  const Array& from = placed.impl().local;
  before_writing(impl.local);
  copy(impl.local, from.storage() == impl.local.storage() ? clone(from) : from);
  note_write(target, placed.impl().lineage, placed.impl().is_rank_local);

  if (!is_recorded) return;
  if (impl.view) {
    record_write_through_view(target, value);
  } else {
    impl.edge = {};
    record_step(target, {value}, [](const Tensor& gradient) { return Tensors{gradient}; });
  }
}

}  // namespace tessera
