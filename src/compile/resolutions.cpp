#include "src/compile/resolutions.h"

#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"

namespace tessera::compiler {
namespace {

Call call_on(const Recorded& view, const Tensor& base) {
  Call call(*view.op);
  call.args = view.args;
  call.operands.push_back(base);
  return call;
}

}  // namespace

const Recorded* Resolutions::view_that_makes(const Tensor& tensor) const {
  const TensorImpl::Promise& promise = tensor.impl().promise;
  if (promise.by == nullptr) return nullptr;
  const Recorded& maker = *std::prev(std::partition_point(
      trace_.calls.begin(), trace_.calls.end(),
      [&](const Recorded& call) { return call.first_result <= promise.value; }));
  if (maker.op->implementation.view == nullptr) return nullptr;
  const Tensor& base = trace_.tensors[maker.operands[0]];
  const bool is_alias = base.layout().pending() && !maker.plan->moves_view &&
                        maker.plan->chosen.new_pending == 0 &&
                        view_on_one_rank(call_on(maker, base), base.impl(), tensor.shape(),
                                         promise.value - maker.first_result);
  return is_alias ? &maker : nullptr;
}

Tensor Resolutions::copy_of(const Tensor& tensor) {
  const TensorImpl& impl = tensor.impl();
  if (const auto found = copies_.find(&impl); found != copies_.end()) return found->second;
  if (impl.promise.by == nullptr) return impl.local ? resolved_copy(tensor) : Tensor();
  const Recorded* view = view_that_makes(tensor);
  const Tensor base = view != nullptr ? copy_of(trace_.tensors[view->operands[0]]) : Tensor();
  if (!base.defined()) return {};
  const Spec seen = find_plan(call_on(*view, base), {&base.impl()})
                        ->chosen.outputs[impl.promise.value - view->first_result];
  return seen->layout.pending() ? Tensor() : copies_[&impl] = like(seen);
}

bool Resolutions::resolve_base(const Tensor& view) {
  const Recorded* maker = view_that_makes(view);
  if (maker == nullptr) return false;
  const Tensor& base = trace_.tensors[maker->operands[0]];
  if (base.numel() > view.numel()) return false;
  if (!copy_of(base).defined()) resolve_base(base);
  if (!copy_of(base).defined()) add(base, with_layout(*spec_of(base), base.layout().resolved()));
  return true;
}

}  // namespace tessera::compiler
