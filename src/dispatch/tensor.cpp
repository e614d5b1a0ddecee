#include "collectives/checks.h"
#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/node.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"

namespace tessera {
namespace {

Leaf* leaf_of(const TensorImpl& tensor) {
  Node* node = tensor.edge.node.get();
  return node != nullptr && node->is_leaf ? static_cast<Leaf*>(node) : nullptr;
}

}  // namespace

Tensor allocate_tensor(Spec spec, std::uint64_t lineage, const Dims& strides) {
  const Shape shape = spec->box(rank()).shape;
  const Dims dense = strides.empty() ? strides : dense_strides_like(strides, spec->shape);
  const bool is_permuted =
      !dense.empty() && !Array::without_data(spec->shape, dense, f32, {}).is_contiguous();
  Array local = is_permuted && spec->is_member(rank())
                    ? Array::ordered_like(strides, shape, spec->held, spec->device)
                    : Array(shape, spec->held, spec->device);
  Tensor tensor = make_tensor(std::move(spec), std::move(local), lineage);
  if (is_permuted) tensor.impl().strides = dense;
  return tensor;
}

Tensor bare_alias(const TensorImpl& tensor) {
  Tensor alias = make_tensor(tensor.spec, tensor.local, tensor.lineage);
  TensorImpl& impl = alias.impl();
  impl.strides = tensor.strides;
  impl.is_rank_local = tensor.is_rank_local;
  impl.derived_version = tensor.derived_version;
  impl.resolved = tensor.resolved;
  impl.content_hash = tensor.content_hash;
  return alias;
}

Dims strides_of(const TensorImpl& tensor) {
  return tensor.strides.empty() ? row_major_strides(tensor.spec->shape) : tensor.strides;
}

std::uint64_t content_hash(TensorImpl& tensor) {
  if (this_process.dry_run) return 0;
  tensor.drop_outdated();
  if (!tensor.content_hash) {
    const Array host = contiguous(to_device(tensor.local, Device::cpu));
    tensor.content_hash = hash_bytes({host.data<char>(), static_cast<std::size_t>(host.nbytes())});
  }
  return *tensor.content_hash;
}

std::uint64_t lineage_on(const Mesh& mesh, TensorImpl& tensor) {
  if (tensor.spec->layout.has_mesh()) return tensor.lineage;
  require(
      !tensor.is_rank_local,
      "{} came from `to_local`, so it differs between ranks and cannot count as replicated: say "
      "how it lies on the mesh with `from_local`",
      *tensor.spec);
  return mesh.size() == 1 ? 0 : content_hash(tensor);
}

bool owns_storage_alone(const Tensor& tensor) {
  const TensorImpl& impl = tensor.impl();
  return tensor.is_only_handle() && !impl.view && impl.local.storage().use_count() == 1 &&
         std::count(impl.strides.begin(), impl.strides.end(), 0) == 0 &&
         impl.local.nbytes() == static_cast<std::int64_t>(impl.local.storage()->bytes());
}

const Shape& Tensor::shape() const { return impl().spec->shape; }
DType Tensor::dtype() const { return impl().spec->dtype; }
Device Tensor::device() const { return impl().spec->device; }
const Layout& Tensor::layout() const { return impl().spec->layout; }
Dims Tensor::local_offsets() const { return impl().spec->box(rank()).start; }
Shape Tensor::local_shape() const { return impl().local.shape(); }
bool Tensor::is_contiguous() const { return impl().strides.empty(); }

std::int64_t Tensor::size(int dim) const {
  require(!shape().empty(), "size: a 0-d tensor has no dimensions");
  return shape()[wrap_dim(dim, shape().rank())];
}

void Tensor::read(void* elements, DType dtype, Reader reader) const {
  on_behalf_of({reader.name, reader.site}, [&] {
    const Tensor whole = relayout(resolve(*this), {});
    check_before_read();
    download(elements, cast(whole.impl().local, dtype));
  });
}

Tensor Tensor::detach() const {
  const TensorImpl& self = current(*this);
  Tensor alias = bare_alias(self);
  // A copy must go on following its base, and refusing writes.
  if (copy_in_chain(self) != nullptr) {
    alias.impl().view = std::make_shared<ViewOrigin>(*self.view);
    alias.impl().view->carries_history = false;
  }
  return alias;
}

bool Tensor::requires_grad() const { return current(*this).edge.node != nullptr; }

Tensor Tensor::requires_grad_(bool required) const {
  TensorImpl& self = current(*this);
  if (required == (self.edge.node != nullptr)) return *this;
  require(is_floating(dtype()),
          "requires_grad_: only floating tensors have gradients, and this is {}", dtype());
  require(required || leaf_of(self) != nullptr,
          "requires_grad_: this tensor has a history; detach() gives one without");
  self.edge = {required ? std::make_shared<Leaf>(self.spec) : nullptr};
  return *this;
}

Tensor Tensor::grad() const {
  const Leaf* leaf = leaf_of(impl());
  return leaf != nullptr ? leaf->grad : Tensor();
}

void Tensor::set_grad(const Tensor& gradient) const {
  Leaf* leaf = leaf_of(impl());
  if (leaf == nullptr && !gradient.defined()) return;
  require(leaf != nullptr,
          "set_grad: this tensor is not a parameter; call requires_grad_() on it first");
  if (gradient.defined()) {
    const Spec expected = with_layout(*impl().spec, layout().resolved());
    require(same_spec(gradient.impl().spec, expected), "set_grad: expected {} on {}, got {} on {}",
            *expected, device(), *gradient.impl().spec, gradient.device());
  }
  leaf->grad = gradient.defined() ? gradient.detach() : Tensor();
}

}  // namespace tessera
