#include <tessera/extend/wrapper.h>

#include "src/dispatch/views.h"

namespace tessera {

Tensors Wrapper::on_op(Call& call) const {
  for (const Tensor& target : call.out) {
    require(wrapper_of(target) == nullptr,
            "this wrapper tensor does not handle writes, and one to a copy of its values would be "
            "lost");
  }
  for (Tensor& operand : call.operands) operand = unwrapped(operand);
  return dispatch(call);
}

Tensor wrap(std::shared_ptr<Wrapper> wrapper) {
  require(wrapper != nullptr, "wrap: the wrapper is null");
  const std::vector<Tensor> inner = wrapper->flatten();
  require(!inner.empty(), "wrap: a wrapper needs at least one inner tensor");
  const Wrapper::Outer outer = wrapper->outer();
  require(outer.strides.empty() || outer.strides.rank() == outer.shape.rank(),
          "wrap: strides {} do not fit shape {}", outer.strides, outer.shape);
  Tensor tensor = like(make_spec(outer.shape, outer.dtype, outer.layout, inner[0].device()));
  if (!outer.strides.empty() &&
      !Array::without_data(outer.shape, outer.strides, f32, {}).is_contiguous()) {
    tensor.impl().strides = outer.strides;
  }
  tensor.impl().wrapper = std::move(wrapper);
  return tensor;
}

Wrapper* wrapper_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.impl().wrapper.get() : nullptr;
}

Tensor map_inner(const Tensor& tensor, const std::function<Tensor(const Tensor&)>& function) {
  const Wrapper* wrapper = wrapper_of(tensor);
  require(wrapper != nullptr, "map_inner: {} is not a wrapper tensor", *spec_of(tensor));
  std::vector<Tensor> inner = wrapper->flatten();
  for (Tensor& each : inner) each = function(each);
  Tensor mapped = wrap(wrapper->unflatten(std::move(inner)));
  require(mapped.shape() == tensor.shape() && mapped.impl().strides == tensor.impl().strides,
          "map_inner: the function turned outer shape {} with strides {} into {} with {}",
          tensor.shape(), strides_of(tensor.impl()), mapped.shape(), strides_of(mapped.impl()));
  return mapped;
}

Tensor unwrapped(Tensor tensor) {
  while (const Wrapper* wrapper = wrapper_of(tensor)) {
    Tensor value = wrapper->materialize();
    require(value.shape() == tensor.shape() && value.dtype() == tensor.dtype(),
            "a wrapper that looks like {} materialized as {}", *spec_of(tensor), *spec_of(value));
    tensor = std::move(value);
  }
  return tensor;
}

bool shares_memory(const Tensor& a, const Tensor& b) {
  if (const Wrapper* wrapper = wrapper_of(a)) {
    const std::vector<Tensor> inner = wrapper->flatten();
    return std::any_of(inner.begin(), inner.end(),
                       [&](const Tensor& each) { return shares_memory(each, b); });
  }
  return wrapper_of(b) != nullptr ? shares_memory(b, a)
                                  : current(a).local.storage() == current(b).local.storage();
}

std::uint64_t version_of(const Tensor& tensor) {
  const Wrapper* wrapper = wrapper_of(tensor);
  if (wrapper == nullptr) return current(tensor).version();
  std::uint64_t writes = 0;
  for (const Tensor& inner : wrapper->flatten()) writes += version_of(inner);
  return writes;
}

}  // namespace tessera
