#include <tessera/autograd.h>
#include <tessera/collectives.h>
#include <tessera/extend/node.h>

#include "collectives/axis_calls.h"
#include "collectives/redistribute.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/ops/distribution.h"

namespace tessera {
namespace {

const Array& local_array(const Tensor& tensor, const Mesh& mesh) {
  const TensorImpl& impl = current(tensor);
  require(!impl.spec->layout.has_mesh(), "{} is on a mesh: use `redistribute`, or pass `to_local`",
          *impl.spec);
  require(impl.spec->device == mesh.device(), "the tensor is on {} and the mesh on {}",
          impl.spec->device, mesh.device());
  require(!tensor.requires_grad() || !is_grad_enabled(),
          "no gradient flows through this call: `detach` the tensor, or use `from_local` and "
          "`redistribute`");
  return impl.local;
}

Tensor plain_tensor(Array array, bool is_rank_local) {
  Spec spec = make_spec(array.shape(), array.dtype(), {}, array.device());
  Tensor tensor = make_tensor(std::move(spec), std::move(array), 0);
  tensor.impl().is_rank_local = is_rank_local;
  return tensor;
}

// The ranks along one axis, as a mesh of their own.
Mesh line_along(const Mesh& mesh, std::string_view axis) { return mesh.sub({std::string(axis)}); }

// A whole tensor on the one rank at a coordinate of a line.
Layout at(const Mesh& line, int coordinate) {
  require(coordinate >= 0 && coordinate < line.size(), "axis '{}' has coordinates 0 to {}, got {}",
          line.axes()[0].name, line.size() - 1, coordinate);
  return Layout::replicated(
      Mesh::imagined({{"rank", 1}}, {{line.ranks()[coordinate]}, line.device()}));
}

Layout at_other(const Mesh& line, int coordinate) {
  require(coordinate != line.coordinate(0), "coordinate {} of axis '{}' is this rank itself",
          coordinate, line.axes()[0].name);
  return at(line, coordinate);
}

Array carry(const Array& local, const Shape& shape, DType dtype, const Layout& from,
            const Layout& to) {
  return move(
      {*find_route(make_spec(shape, dtype, from), make_spec(shape, dtype, to)), local, 0, false});
}

// For a result that all ranks of `line` share.
Tensor carry_to_all(const Tensor& tensor, const Mesh& mesh, const Mesh& line, const Layout& from) {
  const Array& local = local_array(tensor, mesh);
  return plain_tensor(carry(local, local.shape(), local.dtype(), from, Layout::replicated(line)),
                      line.size() < mesh.size());
}

}  // namespace

Tensor PendingTensor::wait(CallSite site) {
  return on_behalf_of({"wait", site}, [&] {
    if (finish_) result_ = std::exchange(finish_, nullptr)();
    require(result_.defined(), "this tensor has been moved from, or has failed to arrive");
    return result_;
  });
}

PendingTensor start_redistribute(TensorArg input, const Layout& layout) {
  return on_behalf_of({"start_redistribute", input.site}, [&] {
    const Tensor tensor = input.tensor;
    require(tensor.layout().has_mesh(), "{} is plain: use `distribute`", *tensor.impl().spec);
    require(layout.has_mesh(), "the layout has no mesh: use `full_tensor`");
    if (tensor.layout() == layout.fitted(tensor.shape())) {
      return PendingTensor([tensor] { return Tensor(tensor); });
    }
    return PendingTensor([tensor, finish = start_relayouts({&tensor, 1}, {&layout, 1}, false),
                          version = tensor.impl().version(), is_recorded = is_grad_enabled()] {
      const Tensor result = finish()[0];
      require(tensor.impl().version() == version,
              "the input was written after `start_redistribute`: wait first, or pass a clone");
      const GradMode as_started(is_recorded);
      return finish_move(result, tensor);
    });
  });
}

void barrier(const Mesh& mesh, std::string_view axis, CallSite site) {
  on_behalf_of({"barrier", site}, [&] { barrier_along(mesh, mesh.axis(axis)); });
}

Tensor broadcast(TensorArg local, const Mesh& mesh, std::string_view axis, int root) {
  return on_behalf_of({"broadcast", local.site}, [&] {
    const Mesh line = line_along(mesh, axis);
    return carry_to_all(local.tensor, mesh, line, at(line, root));
  });
}

Tensor all_reduce(TensorArg local, const Mesh& mesh, std::string_view axis, Reduce reduce) {
  return on_behalf_of({"all_reduce", local.site}, [&] {
    const Mesh line = line_along(mesh, axis);
    return carry_to_all(local.tensor, mesh, line, {line, {Partial(reduce)}});
  });
}

void send(TensorArg local, const Mesh& mesh, std::string_view axis, int to) {
  on_behalf_of({"send", local.site}, [&] {
    const Mesh line = line_along(mesh, axis);
    const Array& array = local_array(local.tensor, mesh);
    carry(array, array.shape(), array.dtype(), at(line, line.coordinate(0)), at_other(line, to));
  });
}

Tensor receive(const Shape& shape, DType dtype, const Mesh& mesh, std::string_view axis, int from,
               CallSite site) {
  return on_behalf_of({"receive", site}, [&] {
    const Mesh line = line_along(mesh, axis);
    return plain_tensor(carry({}, shape, dtype, at_other(line, from), at(line, line.coordinate(0))),
                        true);
  });
}

std::vector<Tensor> all_to_all(const TensorListArg& parts, const Mesh& mesh,
                               std::string_view axis) {
  return on_behalf_of({"all_to_all", parts.site}, [&] {
    require(std::ssize(parts.tensors) == mesh.size(axis),
            "axis '{}' needs one part for each of its {} ranks, got {}", axis, mesh.size(axis),
            parts.tensors.size());
    std::vector<Array> arrays;
    for (const Tensor& part : parts.tensors) {
      require(part.dtype() == parts.tensors[0].dtype(), "the parts mix {} with {}",
              parts.tensors[0].dtype(), part.dtype());
      arrays.push_back(local_array(part, mesh));
    }
    std::vector<Tensor> results;
    for (Array& array : all_to_all_along(mesh, mesh.axis(axis), arrays)) {
      results.push_back(plain_tensor(std::move(array), true));
    }
    return results;
  });
}

}  // namespace tessera
