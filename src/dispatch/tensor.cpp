#include <tessera/extend/node.h>
#include <tessera/extend/wrapper.h>

#include <mutex>

#include "collectives/checks.h"
#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/leaf.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"
#include "src/layout/process.h"

namespace tessera {
namespace {

// Reading a plain tensor may cache its hash, and several threads may read one at once.
constinit std::mutex plain_caches;

}  // namespace

Dims dense_strides(const Dims& strides, const Shape& shape) {
  if (strides.empty()) return {};
  const Dims dense = dense_strides_like(strides, shape);
  return Array::without_data(shape, dense, f32, {}).is_contiguous() ? Dims() : dense;
}

Tensor allocate_tensor(Spec spec, std::uint64_t lineage, const Dims& strides) {
  const Shape shape = spec->box(rank()).shape;
  Dims dense = dense_strides(strides, spec->shape);
  Array local = !dense.empty() && spec->is_member(rank())
                    ? Array::ordered_like(strides, shape, spec->held, spec->device)
                    : Array(shape, spec->held, spec->device);
  Tensor tensor = make_tensor(std::move(spec), std::move(local), lineage);
  tensor.impl().strides = std::move(dense);
  return tensor;
}

Tensor like(Spec spec) { return make_tensor(std::move(spec), {}, 0); }

const Spec& spec_of(const Tensor& tensor) { return tensor.impl().spec; }

Tensor bare_alias(const TensorImpl& tensor) {
  Tensor alias = make_tensor(tensor.spec, tensor.local, tensor.lineage);
  TensorImpl& impl = alias.impl();
  impl.strides = tensor.strides;
  impl.is_rank_local = tensor.is_rank_local;
  if (tensor.spec->layout.pending()) tensor.derived();
  std::unique_lock lock(plain_caches, std::defer_lock);
  if (!tensor.spec->layout.has_mesh()) lock.lock();
  impl.cache = tensor.cache;
  return alias;
}

Dims strides_of(const TensorImpl& tensor) {
  return tensor.strides.empty() ? row_major_strides(tensor.spec->shape) : tensor.strides;
}

Dims strides_of(const Tensor& tensor) { return strides_of(tensor.impl()); }

std::uint64_t content_hash(TensorImpl& tensor) {
  if (this_process.dry_run) return 0;
  std::unique_lock lock(plain_caches);
  if (const std::optional<std::uint64_t> known = tensor.derived().content_hash) return *known;
  lock.unlock();
  before_reading(tensor.local);
  const Array host = contiguous(to_device(tensor.local, Device::cpu));
  const std::uint64_t hash =
      hash_bytes({host.data<char>(), static_cast<std::size_t>(host.nbytes())});
  lock.lock();
  tensor.derived().content_hash = hash;
  return hash;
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
         !impl.local.storage()->is_borrowed() &&
         std::count(impl.strides.begin(), impl.strides.end(), 0) == 0 &&
         impl.local.nbytes() == static_cast<std::int64_t>(impl.local.storage()->bytes());
}

const Shape& Tensor::shape() const { return impl().spec->shape; }
DType Tensor::dtype() const { return impl().spec->dtype; }
Device Tensor::device() const { return impl().spec->device; }
const Layout& Tensor::layout() const { return impl().spec->layout; }
Dims Tensor::local_offsets() const { return impl().spec->box(rank()).start; }
Shape Tensor::local_shape() const { return impl().spec->box(rank()).shape; }
bool Tensor::is_contiguous() const { return impl().strides.empty(); }

std::int64_t Tensor::size(int dim) const {
  require(!shape().empty(), "size: a 0-d tensor has no dimensions");
  return shape()[wrap_dim(dim, shape().rank())];
}

void Tensor::read(void* elements, DType dtype, Reader reader) const {
  on_behalf_of({reader.name, reader.site}, [&] {
    const Tensor whole = relayout(resolve(unwrapped(*this)), {});
    check_before_read();
    download(elements, cast(whole.impl().local, dtype));
  });
}

Tensor Tensor::detach() const {
  if (impl().wrapper) {
    Tensor detached = map_inner(*this, [](const Tensor& inner) { return inner.detach(); });
    detached.impl().view = impl().view;
    return detached;
  }
  const TensorImpl& self = up_to_date(*this);
  Tensor alias = bare_alias(self);
  // A copy must go on following its base, and refusing writes.
  if (copy_in_chain(self) != nullptr) {
    alias.impl().view = std::make_shared<ViewOrigin>(*self.view);
    alias.impl().view->carries_history = false;
  }
  return alias;
}

bool Tensor::requires_grad() const {
  if (impl().promise.by != nullptr) return impl().promise.requires_grad;
  if (!impl().wrapper) return up_to_date(*this).edge.node != nullptr;
  const std::vector<Tensor> inner = impl().wrapper->flatten();
  return std::any_of(inner.begin(), inner.end(),
                     [](const Tensor& each) { return each.requires_grad(); });
}

Tensor Tensor::requires_grad_(bool required) const {
  if (!impl().wrapper && required == requires_grad()) return *this;
  run_recorded("`requires_grad_` changed a tensor");
  TensorImpl& self = current(*this);
  require(is_floating(dtype()),
          "requires_grad_: only floating tensors have gradients, and this is {}", dtype());
  require(required || leaf_of(self) != nullptr,
          "requires_grad_: this tensor has a history; detach() gives one without");
  self.edge = {required ? std::make_shared<Leaf>(self.spec) : nullptr};
  return *this;
}

}  // namespace tessera
