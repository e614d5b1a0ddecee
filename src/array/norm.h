#pragma once

#include <tessera/extend/array.h>

namespace tessera {

// The norm of `in` along the dimensions where `out`, of the same rank, has size 1. Nothing
// overflows or underflows on the way, and no value is read by the host. Over nothing it gives the
// value that leaves a norm of norms unchanged: infinity for a negative order, and otherwise 0.
void norm_into(const Array& out, const Array& in, double order);

}  // namespace tessera
