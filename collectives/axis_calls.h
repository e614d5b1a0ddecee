#pragma once

#include <tessera/extend/array.h>

#include <span>
#include <vector>

// Collectives along one mesh axis that are not redistributions.
namespace tessera {

void barrier_along(const Mesh& mesh, int axis);

// Gives `parts[i]` to the rank at coordinate `i`, and returns what each gave this one. The parts
// have one dtype and any shapes, which travel ahead.
std::vector<Array> all_to_all_along(const Mesh& mesh, int axis, std::span<const Array> parts);

}  // namespace tessera
