// The input is a mesh and a tensor, on a line each.
#include <tessera/extend/spec.h>

#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  const Mesh mesh = Mesh::imagined(parse_axes(take_line(input)));
  law("a mesh is read as it prints", [&] { return parse_axes(to_string(mesh)) == mesh.axes(); });

  const Spec spec = parse_spec(mesh, input);
  law("a tensor is read as it prints",
      [&] { return same_spec(parse_spec(mesh, to_string(*spec)), spec); });
  law("a layout is read as it prints",
      [&] { return parse_layout(mesh, to_string(spec->layout)) == spec->layout; });
  for (const int rank : {0, mesh.size() / 2, mesh.size() - 1}) {
    for (int dim = 0; dim < spec->rank(); ++dim) {
      law("a rank's part lies in the tensor", [&] {
        const Box box = spec->box(rank);
        return box.start[dim] >= 0 && box.shape[dim] >= 0 &&
               box.start[dim] + box.shape[dim] <= spec->shape[dim];
      });
    }
  }
}

}  // namespace tessera
