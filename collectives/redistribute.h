#pragma once

#include <tessera/extend/array.h>
#include <tessera/extend/spec.h>

#include <memory>
#include <span>
#include <vector>

namespace tessera {

// This rank's share of moving a tensor from one layout to another, on one mesh or between two.
class Route;

// Plans it, or finds it in a bounded cache. Sends nothing. The specs have one shape, dtype and
// device, and both have meshes.
std::shared_ptr<const Route> find_route(const Spec& from, const Spec& to);

struct Move {
  const Route& route;
  const Array& local;  // In `from`'s held dtype, with any strides.
  // How the tensor was made. Ranks that pass different values get an error.
  std::uint64_t lineage = 0;
  // Whether the result may be a view of `local`, or a broadcast constant, where nothing has to
  // arrive. Otherwise it is always new and row-major.
  bool may_alias = true;
};

// This rank's part under the new layout, in `to`'s held dtype. Parts are combined in a fixed order
// and in the accumulator's precision, so replicas get the same bits. A value becomes pending
// exactly: one rank keeps it and the others take the combiner's identity.
Array move(const Move& move);

// The same for many tensors, which share one collective where they share a mesh.
std::vector<Array> move_all(std::span<const Move> moves);

// Moves that are under way. Their local arrays must not be written until they have finished,
// which they also do when they are dropped.
class Moving {
 public:
  virtual ~Moving() = default;
  // Called once, and by all ranks in one order among their other collectives.
  virtual std::vector<Array> finish() = 0;
};

// Starts `move_all` without waiting for other ranks. Between hosts and between GPUs it stages up to
// 256 MiB at once; within a host the work is left to `finish`, and costs what `move_all` does.
std::unique_ptr<Moving> start_moves(std::span<const Move> moves);

}  // namespace tessera
