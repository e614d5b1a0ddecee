// Crossing between a tensor and one rank's part of it.
#include <tessera/distribution.h>
#include <tessera/extend/node.h>
#include <tessera/ops/pointwise.h>

#include <map>
#include <mutex>
#include <numeric>

#include "collectives/checks.h"
#include "collectives/summaries.h"
#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/history.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/layout/hash.h"
#include "src/layout/process.h"

namespace tessera {
namespace {

// What each rank tells the others of its part.
struct Part {
  std::int64_t dtype = 0;
  std::int64_t rank = 0;
  std::uint64_t hash = 0;
  std::array<std::int64_t, kMaxRank> sizes = {};
  std::array<std::int64_t, kMaxRank> steps = {};

  static Part of(const Array& local, std::uint64_t hash = 0) {
    Part part{static_cast<int>(local.dtype()), local.rank(), hash};
    std::copy(local.shape().begin(), local.shape().end(), part.sizes.begin());
    std::copy(local.strides().begin(), local.strides().end(), part.steps.begin());
    return part;
  }

  Shape shape() const { return {sizes.begin(), sizes.begin() + rank}; }
  Dims strides() const { return {steps.begin(), steps.begin() + rank}; }
  // Whether it has no gaps, with its dimensions in the order of `order`.
  bool is_dense_like(const Dims& order) const {
    const Dims dense = dense_strides_like(order, shape());
    for (int dim = 0; dim < rank; ++dim) {
      if (sizes[dim] > 1 && steps[dim] != dense[dim]) return shape().numel() == 0;
    }
    return true;
  }
};

// Global strides that allow only those views which every part allows; none for row-major.
Dims strides_for(const Shape& shape, const std::vector<Part>& parts) {
  const auto all_dense_like = [&](const Dims& order) {
    return std::all_of(parts.begin(), parts.end(),
                       [&](const Part& part) { return part.is_dense_like(order); });
  };
  if (all_dense_like(row_major_strides(shape))) return {};
  const Dims order = std::max_element(parts.begin(), parts.end(), [](const Part& a, const Part& b) {
                       return a.shape().numel() < b.shape().numel();
                     })->strides();
  if (std::all_of(parts.begin(), parts.end(), [&](const Part& part) {
        return part.shape() == shape && part.strides() == order;
      })) {
    return order;
  }
  const std::int64_t gap = all_dense_like(order) ? 0 : 1;
  Shape padded = shape;
  for (std::int64_t& size : padded) size += gap;
  Dims strides = dense_strides_like(order, padded);
  for (int dim = 0; dim < strides.rank(); ++dim) {
    const auto repeats = [&](const Part& part) {
      return part.steps[dim] == 0 && (part.sizes[dim] > 1 || parts.size() == 1);
    };
    strides[dim] *= std::any_of(parts.begin(), parts.end(), repeats) ? 0 : 1 + gap;
  }
  return strides;
}

// Parts may hold anything, so a count of the calls on their mesh tells such tensors apart.
std::uint64_t next_lineage(const Mesh& mesh) {
  static std::mutex mutex;
  static std::map<std::uint64_t, std::uint64_t> calls;
  const std::lock_guard lock(mutex);
  return mix(mesh.hash(), calls[mesh.hash()]++);
}

bool has_replicas(const Layout& layout) {
  for (int axis = 0; axis < layout.mesh().ndim(); ++axis) {
    if (layout.placements()[axis].is_replicate() && layout.mesh().size(axis) > 1) return true;
  }
  return false;
}

// Every member's part, in the order of the mesh's ranks.
std::vector<Part> exchange_parts(TensorImpl& local, const Layout& layout, bool with_hash,
                                 std::uint64_t lineage) {
  const Mesh& mesh = layout.mesh();
  const Part own = Part::of(local.local, with_hash ? content_hash(local) : 0);
  const Array sent = upload(&own, {sizeof(Part) / sizeof(std::int64_t)}, i64, mesh.device());
  const Array all = gather_summaries(mesh, ~AxisSet{0} >> (kMaxAxes - mesh.ndim()), sent,
                                     mix(lineage, layout.hash()));
  check_before_read();
  std::vector<Part> parts(mesh.size(), own);
  if (!this_process.dry_run) download(parts.data(), all);
  for (int i = 0; i < mesh.size(); ++i) {
    require(parts[i].dtype == parts[0].dtype && parts[i].rank == parts[0].rank,
            "rank {} has {}{}, but rank {} has {}{}", mesh.ranks()[0], DType(parts[0].dtype),
            parts[0].shape(), mesh.ranks()[i], DType(parts[i].dtype), parts[i].shape());
  }
  return parts;
}

// The shape and the cuts that the parts' sizes imply. Cuts that were given stay.
Spec infer_spec(const std::vector<Part>& parts, const Layout& given) {
  const Mesh& mesh = given.mesh();
  Layout layout = given;
  Shape shape = parts[0].shape();
  for (const Split& split : given.splits()) {
    const int dim = wrap_dim(split.dim, shape.rank());
    require(!shape.empty(), "a 0-d tensor cannot be sharded");
    std::int64_t pieces = 1;
    for (const int axis : split.axes) pieces *= mesh.size(axis);
    std::vector<std::int64_t> cuts(pieces + 1);
    for (int i = 0; i < mesh.size(); ++i) {
      const Dims place = mesh.coordinates_of(mesh.ranks()[i]);
      std::int64_t piece = 0;
      for (const int axis : split.axes) piece = piece * mesh.size(axis) + place[axis];
      cuts[piece + 1] = parts[i].sizes[dim];
    }
    std::partial_sum(cuts.begin(), cuts.end(), cuts.begin());
    shape[dim] = split.cuts.empty() ? cuts.back() : split.cuts.back();
    if (split.cuts.empty()) layout = layout.with_cuts(split.dim, std::move(cuts));
  }
  return make_spec(shape, static_cast<DType>(parts[0].dtype), layout);
}

void check_size(const TensorSpec& spec, int member, const Shape& shape) {
  require(spec.box(member).shape == shape,
          "the part on rank {} has shape {}, but {} needs {} there", member, shape, spec,
          spec.box(member).shape);
}

void check_parts(const TensorSpec& spec, const std::vector<Part>& parts) {
  const Mesh& mesh = spec.layout.mesh();
  std::map<int, std::uint64_t> hashes;
  for (int i = 0; i < mesh.size(); ++i) {
    check_size(spec, mesh.ranks()[i], parts[i].shape());
    hashes[mesh.ranks()[i]] = parts[i].hash;
  }
  for (const int member : mesh.ranks()) {
    Dims place = mesh.coordinates_of(member);
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      if (spec.layout.placements()[axis].is_replicate()) place[axis] = 0;
    }
    require(hashes[member] == hashes[mesh.rank_at(place)],
            "ranks {} and {} are replicas under layout {}, but hold different values",
            mesh.rank_at(place), member, spec.layout);
  }
}

// A write to the result must be refused wherever one to `source` would be.
Tensor share_memory(const TensorImpl& source, Spec spec, Dims strides, std::uint64_t lineage) {
  Tensor result = make_tensor(std::move(spec), source.local, lineage);
  TensorImpl& impl = result.impl();
  impl.strides = std::move(strides);
  if (const ViewOrigin* copy = copy_in_chain(source)) {
    impl.view = std::make_shared<ViewOrigin>(*copy);
    impl.view->parent = {};
    if (copy->link == ViewOrigin::Link::alias) impl.view->link = ViewOrigin::Link::snapshot;
  }
  return result;
}

Tensor part_of(const TensorImpl& whole) {
  const Array& local = whole.local;
  Tensor part = share_memory(whole, make_spec(local.shape(), local.dtype(), {}, local.device()),
                             local.is_contiguous() ? Dims() : local.strides(), 0);
  part.impl().is_rank_local = true;
  return part;
}

// The gradients of a replica's copies are terms of a sum, and the parts of a sum share one
// gradient.
Layout gradient_layout(const Layout& forward) {
  Layout layout = forward.resolved();
  const std::optional<Placement> pending = forward.pending();
  if (pending) {
    require(*pending == Partial() || *pending == Partial(Reduce::avg),
            "the parts of {} have no gradient: resolve it first", *pending);
  }
  for (int axis = 0; axis < layout.mesh().ndim(); ++axis) {
    if (forward.placements()[axis].is_replicate()) layout = layout.with(axis, Partial());
  }
  return layout;
}

// What the sum of the parts is divided by.
int averaged_count(const Layout& layout) {
  int count = 1;
  for (int axis = 0; axis < layout.mesh().ndim(); ++axis) {
    if (layout.placements()[axis] == Partial(Reduce::avg)) count *= layout.mesh().size(axis);
  }
  return count;
}

}  // namespace

Tensor from_local(TensorArg local, const Layout& layout, const FromLocalOptions& options) {
  return on_behalf_of({"from_local", local.site}, [&] {
    TensorImpl& part = current(local.tensor);
    require(!part.spec->layout.has_mesh(), "{} is on a mesh already", *part.spec);
    require(layout.has_mesh(), "the layout has no mesh");
    const Mesh& mesh = layout.mesh();
    require(part.spec->device == mesh.device(), "the part is on {} and the mesh on {}",
            part.spec->device, mesh.device());
    Spec spec = options.shape ? make_spec(*options.shape, part.spec->dtype, layout) : nullptr;
    if (!mesh.contains(rank())) {
      require(spec != nullptr, "rank {} is not a member of mesh {}, so it needs the 'shape'",
              rank(), mesh);
      return allocate_tensor(spec, 0);
    }
    const std::uint64_t lineage = next_lineage(mesh);
    const bool compares = options.check_replicas && has_replicas(layout);
    std::vector<Part> parts = {Part::of(part.local)};
    if (!spec || compares) {
      parts = exchange_parts(part, layout, compares, lineage);
      if (!spec) spec = infer_spec(parts, layout);
      if (!this_process.dry_run) check_parts(*spec, parts);
    }
    check_size(*spec, rank(), part.spec->shape);

    Tensor whole = share_memory(part, spec, strides_for(spec->shape, parts), lineage);
    record_step(
        whole, {local.tensor},
        [spec](const Tensor& gradient) {
          const Layout wanted = gradient_layout(spec->layout);
          const Tensor part = this_thread_differentiated != nullptr
                                  ? to_local(gradient, wanted)
                                  : part_of(relayout(gradient, wanted).impl());
          const int count = averaged_count(spec->layout);
          return Tensors{count == 1 ? part : part / count};
        },
        true);
    return whole;
  });
}

Tensor to_local(TensorArg input) {
  return on_behalf_of({"to_local", input.site}, [&] {
    const TensorImpl& whole = current(input.tensor);
    if (!whole.spec->layout.has_mesh()) return input.tensor;
    Tensor part = part_of(whole);
    record_step(part, {input.tensor}, [spec = whole.spec](const Tensor& gradient) {
      const int count = averaged_count(spec->layout);
      const bool is_shared = spec->layout.pending().has_value();
      return Tensors{from_local(count == 1 ? gradient : gradient * count,
                                gradient_layout(spec->layout), {spec->shape, is_shared})};
    });
    return part;
  });
}

Tensor to_local(TensorArg input, const Layout& layout) {
  return on_behalf_of({"to_local", input.site},
                      [&] { return to_local(redistribute(input, layout)); });
}

}  // namespace tessera
