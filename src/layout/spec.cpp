#include <tessera/error.h>
#include <tessera/extend/spec.h>

#include <array>

#include "src/layout/hash.h"

namespace tessera {
namespace {

// Leaves room to count bytes, and to add up sizes, without overflow.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

void check_shape(const Shape& shape) {
  require(shape.rank() <= kMaxRank, "a tensor may have at most {} dimensions, got {}", kMaxRank,
          shape.rank());
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) {
    require(size >= 0, "shape {} has a negative size", shape);
    require(size <= kMaxElements / elements, "shape {} has more than 2^56 elements", shape);
    elements *= std::max<std::int64_t>(size, 1);
  }
}

void check_combiner(const Placement& pending, DType dtype) {
  if (pending.kind == Placement::Kind::norm_partial) {
    require(is_floating(dtype), "{} needs a floating dtype, got {}", pending, dtype);
  }
  if (pending.reduce == Reduce::all || pending.reduce == Reduce::any) {
    require(dtype == boolean || dtype == u8, "{} needs bool or u8, got {}", pending, dtype);
  }
}

Spec build(const Shape& shape, DType dtype, DType held, const Layout& layout, Device device) {
  check_shape(shape);
  if (const auto pending = layout.pending()) check_combiner(*pending, dtype);
  TensorSpec spec{shape, dtype, held, layout.has_mesh() ? layout.mesh().device() : device,
                  layout.fitted(shape)};
  spec.hash = mix_all(mix_all(spec.layout.hash(), shape),
                      std::array{int(dtype), int(held), int(spec.device)});
  return std::make_shared<const TensorSpec>(std::move(spec));
}

}  // namespace

Box TensorSpec::box(int rank) const {
  return is_member(rank) ? layout.box(shape, rank) : Box{{0}, {0}};
}

Spec make_spec(const Shape& shape, DType dtype, const Layout& layout, Device device) {
  return build(shape, dtype, dtype, layout, device);
}

Spec make_accumulating_spec(const Shape& shape, DType dtype, const Layout& layout, Device device) {
  const std::optional<Placement> pending = layout.pending();
  const bool rounds = pending && pending->reduce <= Reduce::prod;
  return build(shape, dtype, rounds ? accumulator_of(dtype) : dtype, layout, device);
}

Spec with_device(const TensorSpec& spec, Device device) {
  const Layout& from = spec.layout;
  Layout layout = from.has_mesh() ? Layout(from.mesh().to(device), from.placements()) : from;
  for (const Split& split : from.splits()) {
    layout = layout.with_order(split.dim, split.axes)
                 .with_cuts(split.dim, from.cuts(spec.shape, split.dim));
  }
  return build(spec.shape, spec.dtype, spec.held, layout, device);
}

Spec with_layout(const TensorSpec& spec, const Layout& layout) {
  return build(spec.shape, spec.dtype, layout.pending() ? spec.held : spec.dtype, layout,
               spec.device);
}

}  // namespace tessera
