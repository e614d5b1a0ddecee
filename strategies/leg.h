#pragma once

#include <array>
#include <map>

#include "strategies/grid.h"

namespace tessera::routing {

// One step of a redistribution, as a role for each mesh axis. Every rank takes, from each source
// cell that overlaps its target box, one copy of every pending part. Where several ranks need the
// same reduced elements, each reduces a share and they swap the results.
//
// A leg refers to its specs. It reduces only within one mesh: see `waypoint`.
class Leg {
 public:
  // `fewest_bytes` spares no round and no link to save a byte, and so gives the lower bound.
  enum class Aim { fastest, fewest_bytes };

  Leg(const TensorSpec& from, const TensorSpec& to, Aim aim = Aim::fastest);

  // Whether any rank needs another's data.
  bool moves_data() const;
  // The bytes that the rank at a position of the target mesh receives. Their sum over the mesh is
  // exact; one rank's may be off by an element of each cell where shares are uneven.
  std::int64_t bytes_received(int position) const;

  // Axes that data has to cross, and those that it may cross to come from a nearer holder.
  AxisSet crossed_axes() const { return source.real_axes() & ~(idle | aligned); }
  AxisSet group_axes() const;
  // The axes along which reduced shares are swapped in a second round.
  AxisSet swapped_axes() const { return gathered | scattered; }

  const TensorSpec& from;
  const TensorSpec& to;
  const Grid source;
  const Grid target;
  const bool is_one_mesh;

  // Axes of the source. Parts combine along these,
  AxisSet reduced = 0;
  // nothing crosses these,
  AxisSet idle = 0;
  // and along these replicas, each rank is served best by the one at its own coordinate.
  AxisSet aligned = 0;

  // Axes of the target. Along those that become pending, an element stays with the rank that holds
  // it if the axis sharded it, and goes to the first otherwise.
  AxisSet kept_by_holder = 0;
  AxisSet kept_by_first = 0;
  // Ranks along these need the same reduced elements. They divide the work by source cell where the
  // axis sharded the source, and into even shares of each cell otherwise.
  AxisSet gathered = 0;
  AxisSet scattered = 0;

 private:
  void assign_source_axes(AxisSet still_pending);
  void divide_reduction(AxisSet copies, Aim aim);
  std::int64_t elements_in_cells_of(AxisSet axes, int position, const Box& box) const;

  // Many ranks ask for the same lengths: by axes, offset along them, and range of the dimension.
  mutable std::map<std::array<std::int64_t, 4>, std::int64_t> lengths_;
};

// A reduction between meshes is first scattered over the source's own, to this spec. Null for any
// other redistribution.
Spec waypoint(const TensorSpec& from, const TensorSpec& to);

}  // namespace tessera::routing
