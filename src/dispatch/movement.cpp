#include "src/dispatch/movement.h"

#include "collectives/redistribute.h"
#include "src/array/elementwise.h"
#include "src/dispatch/history.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

// One tensor on its way to a layout.
struct Relayout {
  Relayout(const Tensor& tensor, const Layout& layout) : from(current(tensor)) {
    const TensorSpec& given = *from.spec;
    const bool has_mesh = given.layout.has_mesh();
    to = given.layout == layout ? from.spec : with_layout(given, layout);
    require(to->device == given.device,
            "the tensor is on {} and the mesh on {}: move it with `to(device)` first", given.device,
            to->device);
    if (!has_mesh && !layout.has_mesh()) return;
    const Mesh& mesh = has_mesh ? given.layout.mesh() : layout.mesh();
    require(layout.has_mesh() || mesh.contains(rank()),
            "rank {} is not a member of the tensor's mesh, so it cannot read it", rank());
    const auto on_mesh = [&](const Spec& spec) {
      return spec->layout.has_mesh() ? spec : with_layout(*spec, Layout::replicated(mesh));
    };
    const Spec source = on_mesh(from.spec);
    const Spec target = on_mesh(to);
    // Ranks outside the first mesh cannot know how the tensor was made.
    lineage = target->layout.mesh() == mesh ? lineage_on(mesh, from) : source->hash;
    if (!same_spec(source, target)) route = find_route(source, target);
  }

  Tensor finish(Array local, bool may_alias) const {
    Tensor result = make_tensor(to, std::move(local), lineage);
    if (may_alias && !route) result.impl().strides = from.strides;
    result.impl().is_rank_local = from.is_rank_local;
    return result;
  }

  Array unmoved(bool may_alias) const { return may_alias ? from.local : clone(from.local); }

  TensorImpl& from;
  Spec to;
  std::shared_ptr<const Route> route;
  std::uint64_t lineage = 0;
};

struct Relayouts {
  Relayouts(std::span<const Tensor> tensors, std::span<const Layout> layouts, bool may_alias)
      : may_alias(may_alias) {
    jobs.reserve(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const Relayout& job = jobs.emplace_back(tensors[i], layouts[i]);
      if (job.route) moves.push_back({*job.route, job.from.local, job.lineage, may_alias});
    }
  }

  Tensors finish(std::vector<Array> arrived) const {
    auto next = arrived.begin();
    Tensors results;
    for (const Relayout& job : jobs) {
      results.push_back(
          job.finish(job.route ? std::move(*next++) : job.unmoved(may_alias), may_alias));
    }
    return results;
  }

  bool may_alias;
  std::vector<Relayout> jobs;
  std::vector<Move> moves;
};

// The parent of a pending view, if that is pending in the same way.
const Tensor* pending_parent(const TensorImpl& tensor) {
  if (!tensor.view || tensor.view->link != ViewOrigin::Link::alias) return nullptr;
  return tensor.view->parent_spec->layout.pending() ? &tensor.view->base() : nullptr;
}

}  // namespace

Tensor relayout(const Tensor& tensor, const Layout& layout, bool may_alias) {
  const Relayout job(tensor, layout);
  return job.finish(job.route ? move({*job.route, job.from.local, job.lineage, may_alias})
                              : job.unmoved(may_alias),
                    may_alias);
}

Tensors relayout_all(std::span<const Tensor> tensors, std::span<const Layout> layouts,
                     bool may_alias) {
  const Relayouts batch(tensors, layouts, may_alias);
  return batch.finish(move_all(batch.moves));
}

std::function<Tensors()> start_relayouts(std::span<const Tensor> tensors,
                                         std::span<const Layout> layouts, bool may_alias) {
  const auto batch = std::make_shared<const Relayouts>(tensors, layouts, may_alias);
  return
      [batch, moving = std::shared_ptr(start_moves(batch->moves)),
       kept_alive = Tensors(tensors.begin(), tensors.end()),
       queues = this_thread_queues != nullptr ? this_thread_queues->shared_from_this() : nullptr] {
        // The results belong to the stream that started them.
        const QueuesScope as_started(queues.get());
        return batch->finish(moving->finish());
      };
}

Tensor resolved_copy(const Tensor& tensor) {
  TensorImpl& impl = up_to_date(tensor);
  if (!impl.spec->layout.pending()) return {};
  Tensor& copy = impl.derived().resolved;
  const Tensor* parent = copy.defined() ? nullptr : pending_parent(impl);
  if (parent == nullptr) return copy;
  if (const Tensor base = resolved_copy(*parent); base.defined()) {
    const Tensor view = impl.view->step.replay(base);
    if (!view.layout().pending()) copy = view;
  }
  return copy;
}

bool resolve_base(const Tensor& view) {
  const Tensor* parent = pending_parent(view.impl());
  if (parent == nullptr || parent->numel() > view.numel()) return false;
  resolve(*parent);
  return true;
}

Tensor resolve(const Tensor& tensor) {
  if (!tensor.layout().pending()) return tensor;
  if (!resolved_copy(tensor).defined()) resolve_base(tensor);
  if (!resolved_copy(tensor).defined())
    tensor.impl().derived().resolved = relayout(tensor, tensor.layout().resolved(), false);
  const Tensor& copy = tensor.impl().derived().resolved;
  return this_thread_differentiated != nullptr ? with_history(copy, tensor.impl().edge) : copy;
}

Tensor convert(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  const bool stays_pending =
      tensor.layout().pending() == Partial() && is_floating(tensor.dtype()) && is_floating(dtype);
  const Tensor source = stays_pending ? tensor : resolve(tensor);
  const TensorImpl& from = current(source);
  const Spec spec =
      make_accumulating_spec(from.spec->shape, dtype, from.spec->layout, from.spec->device);
  Tensor result = make_tensor(spec, cast(from.local, spec->held), from.lineage);
  result.impl().is_rank_local = from.is_rank_local;
  return result;
}

}  // namespace tessera
