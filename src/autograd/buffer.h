#pragma once

#include <span>

#include "src/dispatch/tensor_impl.h"
#include "strategies/cost.h"

// How the terms of a gradient are placed and added up. While this thread records, which it does for
// a higher derivative, each of these steps keeps the history.
namespace tessera {

bool on_same_mesh(const Layout& a, const Layout& b);

// Gives `copy`, which has the values of `original`, its history too.
Tensor inheriting(Tensor copy, const Tensor& original);

// Adds a term to `total`, which may be undefined. It writes only to a dense buffer that nothing
// else holds, and to none while a graph is recorded. Pending sums add up locally.
void accumulate(Tensor& total, Tensor term);

// The same for terms that may lie on different meshes. Those meet under the layout of `home`.
void accumulate(Tensor& total, Tensor term, const TensorSpec& home);

// Whether a term can be added to another of its mesh where that lies, without a collective.
bool adds_into(const TensorSpec& term, const TensorSpec& other);

// Where terms of one mesh are added, and what it takes to bring them there and their sum home.
struct Meeting {
  Layout layout;
  Traffic traffic;
};

// The one that moves the fewest bytes: at home, or where one of the terms lies.
Meeting cheapest_meeting(std::span<const Spec> terms, const TensorSpec& home);

// The sum of terms of which none adds into another.
Tensor add_up(Tensors terms, const TensorSpec& home);

// The forward layout with pending axes replicated, or still pending for a node that lets them pass.
Tensor conform(Tensor gradient, const Spec& forward, bool takes_pending);

// Row-major, and with memory of its own.
Tensor owned(Tensor gradient);

}  // namespace tessera
