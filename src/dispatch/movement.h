#pragma once

#include <functional>
#include <span>

#include "src/dispatch/tensor_impl.h"

// Moving tensors between layouts, without history.
namespace tessera {

// `tensor` under `layout`. A plain tensor counts as replicated, and a layout without a mesh asks
// for the whole. With `may_alias` the result may share the input's memory and have any strides.
Tensor relayout(const Tensor& tensor, const Layout& layout, bool may_alias = true);

// The same for many, in one collective for each mesh.
Tensors relayout_all(std::span<const Tensor> tensors, std::span<const Layout> layouts,
                     bool may_alias = true);

// Starts the same without waiting for other ranks. The function that it returns finishes it, and is
// called at most once. The tensors must not be written until then.
std::function<Tensors()> start_relayouts(std::span<const Tensor> tensors,
                                         std::span<const Layout> layouts, bool may_alias = true);

// The copy without pending reductions that an earlier reader left, or an undefined tensor.
Tensor resolved_copy(const Tensor& tensor);

// `tensor` without pending reductions. The copy stays with it until the next write. In a gradient
// that is being recorded, it has the history of `tensor`.
Tensor resolve(const Tensor& tensor);

// Resolves the base of a pending view if that is no larger, and returns whether it did.
bool resolve_base(const Tensor& view);

// `tensor` in another dtype. A pending sum stays pending from one floating dtype to another.
Tensor convert(const Tensor& tensor, DType dtype);

}  // namespace tessera
