#include "src/ops/distribution.h"

#include <tessera/distribution.h>
#include <tessera/extend/node.h>

#include <array>

#include "collectives/checks.h"
#include "src/array/backend.h"
#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/mode_stack.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"
#include "src/layout/process.h"

namespace tessera {
namespace {

bool has_negative(const Array& part) {
  const Array found(Shape(part.rank(), 1), f64, part.device());
  evaluate_reduced(found, Reduce::sum, {&part}, {}, f64,
                   [](const expr::Exprs& in) -> expr::Exprs { return {cast(in[0] < 0, f64)}; });
  double count = 0;
  download(&count, found);
  return count > 0;
}

Layout on_one_rank(const Mesh& mesh, int member) {
  require(mesh.contains(member), "rank {} is not a member of mesh {}", member, mesh);
  return Layout::replicated(Mesh::imagined({{"rank", 1}}, {{member}, mesh.device()}));
}

// The other ranks learn the dtype and the shape first.
Tensor distribute_from(int holder, const Tensor& given, const Layout& layout) {
  const Mesh& mesh = layout.mesh();
  const Layout home = on_one_rank(mesh, holder);
  require(mesh.contains(rank()), "rank {} is not a member of mesh {}, so it cannot learn the shape",
          rank(), mesh);
  const bool holds = rank() == holder || this_process.dry_run;
  std::array<std::int64_t, kMaxRank + 2> facts = {};
  const bool is_valid = holds && given.defined() && !given.layout().has_mesh();
  if (is_valid) {
    facts = {static_cast<int>(given.dtype()) + 1, given.dim()};
    std::copy(given.shape().begin(), given.shape().end(), facts.begin() + 2);
  }
  const Shape length = {std::ssize(facts)};
  const Array sent =
      holds ? upload(facts.data(), length, i64, mesh.device()) : Array({0}, i64, mesh.device());
  const Tensor heard =
      relayout(make_tensor(make_spec(length, i64, home), sent, 0), Layout::replicated(mesh));
  check_before_read();
  if (!holds) download(facts.data(), heard.impl().local);
  require(facts[0] != 0, "rank {} did not pass a plain tensor", holder);

  const Spec spec = make_spec(Shape(facts.begin() + 2, facts.begin() + 2 + facts[1]),
                              static_cast<DType>(facts[0] - 1), home);
  const Tensor source = rank() == holder
                            ? make_tensor(spec, to_device(current(given).local, spec->device), 0)
                            : allocate_tensor(spec, 0);
  return finish_move(relayout(source, layout, false), source);
}

Tensor move_to(const Tensor& tensor, const Layout& layout) {
  require(tensor.layout().has_mesh(), "{} is plain: use `distribute`", *tensor.impl().spec);
  return finish_move(relayout(tensor, layout, false), tensor);
}

const Op& kRedistribute =
    implement("redistribute", {.composite = [](const Call& call) {
                return Tensors{move_to(call.operands[0], call.operands[1].layout())};
              }});

}  // namespace

Tensor finish_move(Tensor result, const Tensor& input) {
  const std::optional<Placement> pending = result.layout().pending();
  if (pending && pending->kind == Placement::Kind::norm_partial &&
      pending != input.layout().pending() && has_negative(result.impl().local)) {
    adopt_fault({Fault::negative_norm});
  }
  // The engine brings a gradient back to its tensor's layout and mesh.
  record_step(
      result, {input}, [](const Tensor& gradient) { return Tensors{gradient}; }, true);
  return result;
}

Tensor distribute(TensorArg whole, const Layout& layout, const DistributeOptions& options) {
  return on_behalf_of({"distribute", whole.site}, [&] {
    require(layout.has_mesh(), "the layout has no mesh");
    if (options.from_rank) return distribute_from(*options.from_rank, whole.tensor, layout);
    require(!whole.tensor.layout().has_mesh(), "{} is on a mesh already: use `redistribute`",
            *whole.tensor.impl().spec);
    const Tensor source = whole.tensor.to(layout.mesh().device());
    return finish_move(relayout(source, layout, false), source);
  });
}

Tensor redistribute(TensorArg input, const Layout& layout) {
  return on_behalf_of({"redistribute", input.site}, [&] {
    const Tensor& tensor = input.tensor;
    require(layout.has_mesh(), "the layout has no mesh: use `full_tensor`");
    if (tensor.layout() == layout.fitted(tensor.shape())) return tensor;
    // The layout is dressed as a tensor only if somebody will look.
    if (this_thread_modes.depth == 0 && !tensor.impl().wrapper) return move_to(tensor, layout);
    return kRedistribute(tensor, like(make_spec(tensor.shape(), tensor.dtype(), layout)));
  });
}

Tensor full_tensor(TensorArg input, const FullTensorOptions& options) {
  return on_behalf_of({"full_tensor", input.site}, [&] {
    const Tensor tensor = unwrapped(input.tensor);
    if (!options.to_rank || !tensor.layout().has_mesh()) {
      const Tensor whole = relayout(tensor, {}, false);
      check_before_read();
      return finish_move(whole, tensor);
    }
    const Tensor gathered = relayout(tensor, on_one_rank(tensor.mesh(), *options.to_rank), false);
    check_before_read();
    return rank() == *options.to_rank ? relayout(gathered, {}) : Tensor();
  });
}

}  // namespace tessera
