// Copies, conversions and overwrites.
#include <tessera/extend/backward.h>
#include <tessera/extend/node.h>
#include <tessera/extend/wrapper.h>
#include <tessera/ops/views.h>

#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/ops/formula.h"

namespace tessera {
namespace {

expr::Expr input_as_stored(const Terms& in) { return in.raw("input"); }

// The engine converts gradients itself, and keeps a pending sum pending while it does.
const Op& implement_copy(std::string_view name) {
  Implementation implementation = from_formula(input_as_stored);
  implementation.gradient = [](const Arguments& /*args*/, Backward& node) {
    node.set(0, node.grad());
  };
  implementation.saves_operand = nullptr;
  implementation.gradient_passes_pending = true;
  return implement(name, std::move(implementation));
}

const Op& kTo = implement_copy("to");
const Op& kClone = implement_copy("clone");
const Op& kContiguous = implement_copy("contiguous");
const Op& kCopy = implement("copy", from_formula([](const Terms& in) { return in["source"]; }));

Tensor on_device(const Tensor& tensor, Device device) {
  const TensorImpl& from = current(tensor);
  Tensor result =
      make_tensor(with_device(*from.spec, device), to_device(from.local, device), from.lineage);
  result.impl().is_rank_local = from.is_rank_local;
  return result;
}

}  // namespace

Tensor Tensor::to(DType dtype, CallSite site) const {
  return dtype == this->dtype() ? *this : kTo(TensorArg(*this, site), dtype);
}

Tensor Tensor::to(Device device, CallSite site) const {
  const Device home = this->device();
  if (device == home) return *this;
  if (impl().wrapper)
    return map_inner(*this, [&](const Tensor& inner) { return inner.to(device, site); });
  return on_behalf_of({"to", site}, [&] {
    Tensor result = on_device(*this, device);
    record_step(
        result, {*this}, [home](const Tensor& gradient) { return Tensors{gradient.to(home)}; },
        true);
    return result;
  });
}

Tensor Tensor::clone(CallSite site) const { return kClone(TensorArg(*this, site)); }

Tensor Tensor::copy_(const Tensor& source, CallSite site) const {
  return on_behalf_of({"copy_", site},
                      [&] { return kCopy(like(impl().spec), source.to(device()), Out(*this)); });
}

Tensor Tensor::fill_(Scalar value, CallSite site) const {
  return on_behalf_of({"fill_", site}, [&] { return kCopy(like(impl().spec), value, Out(*this)); });
}

Tensor contiguous(TensorArg input) {
  return input.tensor.is_contiguous() ? input.tensor : kContiguous(input);
}

}  // namespace tessera
