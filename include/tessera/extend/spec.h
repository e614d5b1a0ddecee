#pragma once

#include <tessera/dtype.h>
#include <tessera/layout.h>

#include <memory>
#include <string_view>

namespace tessera {

/// All that planning knows of a tensor. It is the same on every rank.
struct TensorSpec {
  Shape shape;
  DType dtype = f32;
  /// The dtype of the local array: wider than `dtype` for parts that keep an accumulator's
  /// precision.
  DType held = f32;
  Device device = Device::cpu;
  Layout layout;
  std::uint64_t hash = 0;

  /// The number of dimensions, and of elements.
  int rank() const { return shape.rank(); }
  std::int64_t numel() const { return shape.numel(); }
  /// Whether `rank` takes part in it. Every rank does in a plain tensor.
  bool is_member(int rank) const { return !layout.has_mesh() || layout.mesh().contains(rank); }
  /// What `rank` holds. For a rank outside the mesh that is a box of shape [0].
  Box box(int rank) const;

  bool operator==(const TensorSpec&) const = default;
};

/// Specs never change, and are shared.
using Spec = std::shared_ptr<const TensorSpec>;

/// Checks the shape and fits the layout to it. A layout's mesh overrides `device`.
Spec make_spec(const Shape& shape, DType dtype, const Layout& layout, Device device = Device::cpu);

/// The same, with pending sums, products and norms of 16-bit floats held in f32.
Spec make_accumulating_spec(const Shape& shape, DType dtype, const Layout& layout,
                            Device device = Device::cpu);

/// The same tensor under another layout. Parts stay wide for as long as some are pending.
Spec with_layout(const TensorSpec& spec, const Layout& layout);

/// The same tensor on another device, with its mesh.
Spec with_device(const TensorSpec& spec, Device device);

/// Whether they are equal.
inline bool same_spec(const Spec& a, const Spec& b) {
  return a == b || (a->hash == b->hash && *a == *b);
}

/// `f32[512,50304]:S0,S1`.
std::string to_string(const TensorSpec& spec);

/// The inverse of `to_string`. Without placements the tensor is replicated.
Spec parse_spec(const Mesh& mesh, std::string_view text);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::TensorSpec);
