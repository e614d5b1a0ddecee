#pragma once

#include <tessera/extend/array.h>
#include <tessera/extend/node.h>
#include <tessera/extend/op.h>
#include <tessera/extend/spec.h>
#include <tessera/tensor.h>

#include <memory>
#include <optional>

namespace tessera {

class Recording;
class Wrapper;
struct ViewOrigin;

struct TensorImpl {
  TensorImpl(Spec spec, Array local, std::uint64_t lineage)
      : spec(std::move(spec)), local(std::move(local)), lineage(lineage) {}
  TensorImpl(const TensorImpl&) = default;
  TensorImpl& operator=(const TensorImpl&) = default;
  ~TensorImpl() {
    if (view) release_bases();
  }

  std::uint64_t version() const { return local.storage()->version; }

  Spec spec;
  Array local;
  // The strides that it would have on one rank, or none for row-major. They decide what a view
  // aliases, so that the layout does not.
  Dims strides;
  // A hash of how it was made, which is the same on every rank. A plain tensor's values stand for
  // it.
  std::uint64_t lineage;
  Edge edge;
  std::shared_ptr<ViewOrigin> view;
  // How often an op has changed its shape in place. Each time it became a view of what it was.
  int generation = 0;
  // A user's type that stands for it, in place of `local`.
  std::shared_ptr<Wrapper> wrapper;
  // A compiled function has only recorded the op that makes it. Until that has run, which
  // `current` sees to, it has no `local`, `edge` or `view`.
  struct Promise {
    Recording* by = nullptr;
    int value = 0;
    bool requires_grad = false;
  } promise;
  // Gives its values again, without history. A gradient node keeps this in place of the memory,
  // also for a view of it. It counts only while `version()` is `remake_version`, so any write voids
  // it; set that too unless the memory has never been written to in place.
  std::shared_ptr<const std::function<Tensor()>> remake;
  std::uint64_t remake_version = 0;
  // It came from `to_local`, and differs between ranks.
  bool is_rank_local = false;

  // What was worked out from the values. Bare aliases share it, and any write drops it.
  struct Derived {
    std::uint64_t version = 0;
    Tensor resolved = {};
    std::optional<std::uint64_t> content_hash = {};
  };
  mutable std::shared_ptr<Derived> cache;

  Derived& derived() const {
    if (!cache) cache = std::make_shared<Derived>();
    if (cache->version != version()) *cache = {version()};
    return *cache;
  }

 private:
  void release_bases();
};

inline Tensor make_tensor(Spec spec, Array local, std::uint64_t lineage) {
  return Tensor(std::make_shared<TensorImpl>(std::move(spec), std::move(local), lineage));
}

// Global strides without gaps, in the order of `strides`; none if that is row-major.
Dims dense_strides(const Dims& strides, const Shape& shape);

// Uninitialised, with its dimensions in the order of `strides` if there are any.
Tensor allocate_tensor(Spec spec, std::uint64_t lineage, const Dims& strides = {});

// The same memory, with no history and no link to a base.
Tensor bare_alias(const TensorImpl& tensor);

// The global strides, row-major ones too.
Dims strides_of(const TensorImpl& tensor);

// A hash of this rank's values, taken once for each version.
std::uint64_t content_hash(TensorImpl& tensor);

// What stands for the tensor in the cross-rank check, when it is used on `mesh`. Refuses a
// rank-local one.
std::uint64_t lineage_on(const Mesh& mesh, TensorImpl& tensor);

// Whether nothing else can see its memory, and every element has its own.
bool owns_storage_alone(const Tensor& tensor);

}  // namespace tessera
