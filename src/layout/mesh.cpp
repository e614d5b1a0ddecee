#include <tessera/error.h>
#include <tessera/mesh.h>

#include <numeric>

#include "src/layout/hash.h"
#include "src/layout/spelling.h"

namespace tessera {

struct Mesh::Data {
  std::vector<Axis> axes;
  std::vector<int> ranks;
  std::vector<int> position_of_rank;  // -1 for ranks that are not members.
  Device device = Device::cpu;
  std::uint64_t hash = 0;
};

namespace {

int checked_size(const std::vector<Axis>& axes) {
  require(!axes.empty() && axes.size() <= kMaxAxes, "a mesh needs 1 to {} axes, got {}", kMaxAxes,
          axes.size());
  std::int64_t size = 1;
  for (const Axis& axis : axes) {
    require(axis.size > 0, "mesh axis '{}' has size {}, and needs at least 1", axis.name,
            axis.size);
    require(std::count_if(axes.begin(), axes.end(),
                          [&](const Axis& other) { return other.name == axis.name; }) == 1,
            "the mesh has two axes named '{}'", axis.name);
    size *= axis.size;
    require(size <= kMaxRanks, "a mesh may have at most {} ranks", kMaxRanks);
  }
  return static_cast<int>(size);
}

}  // namespace

Mesh::Mesh(Unchecked /*unused*/, std::vector<Axis> axes, MeshOptions options) {
  const int size = checked_size(axes);
  Data data{
      std::move(axes), std::move(options.ranks), {}, options.device.value_or(default_device())};
  if (data.ranks.empty()) {
    data.ranks.resize(size);
    std::iota(data.ranks.begin(), data.ranks.end(), 0);
  }
  require(std::ssize(data.ranks) == size, "the mesh has {} places, but {} ranks are listed", size,
          data.ranks.size());
  for (int position = 0; position < size; ++position) {
    const int member = data.ranks[position];
    require(member >= 0 && member < kMaxRanks, "the mesh lists rank {}, which cannot exist",
            member);
    if (member >= std::ssize(data.position_of_rank)) data.position_of_rank.resize(member + 1, -1);
    require(data.position_of_rank[member] < 0, "the mesh lists rank {} twice", member);
    data.position_of_rank[member] = position;
  }
  data.hash = mix_all(static_cast<std::uint64_t>(data.device), data.ranks);
  for (const Axis& axis : data.axes) {
    data.hash = mix(mix(data.hash, hash_bytes(axis.name)), axis.size);
  }
  data_ = std::make_shared<const Data>(std::move(data));
}

Mesh::Mesh(std::vector<Axis> axes, MeshOptions options)
    : Mesh(Unchecked{}, std::move(axes), options) {
  require(!options.ranks.empty() || size() == world_size(),
          "mesh {} needs {} rank{}, but the job has {}: launch it with `mpirun -n {}`, or change "
          "the mesh",
          *this, size(), size() == 1 ? "" : "s", world_size(), size());
  const auto highest = std::ssize(data_->position_of_rank) - 1;
  require(highest < world_size(), "mesh {} lists rank {}, but the job has only {} ranks", *this,
          highest, world_size());
}

Mesh::Mesh(std::initializer_list<Axis> axes, MeshOptions options)
    : Mesh(std::vector<Axis>(axes), std::move(options)) {}

Mesh::Mesh(std::vector<Axis> axes, Device device) : Mesh(std::move(axes), {.device = device}) {}

Mesh Mesh::imagined(std::vector<Axis> axes, MeshOptions options) {
  return {Unchecked{}, std::move(axes), std::move(options)};
}

Mesh Mesh::sub(const std::vector<std::string>& names) const {
  std::vector<Axis> kept;
  kept.reserve(names.size());
  for (const std::string& name : names) kept.push_back(axes()[axis(name)]);
  std::vector<int> members(checked_size(kept));
  Dims place = coordinates_of(rank());
  for (int position = 0; position < std::ssize(members); ++position) {
    int rest = position;
    for (auto inner = kept.rbegin(); inner != kept.rend(); ++inner) {
      place[axis(inner->name)] = rest % inner->size;
      rest /= inner->size;
    }
    members[position] = rank_at(place);
  }
  return imagined(std::move(kept), {std::move(members), device()});
}

Mesh Mesh::to(Device device) const { return imagined(axes(), {ranks(), device}); }

const std::vector<Axis>& Mesh::axes() const { return data_->axes; }
int Mesh::size() const { return static_cast<int>(data_->ranks.size()); }
Device Mesh::device() const { return data_->device; }
const std::vector<int>& Mesh::ranks() const { return data_->ranks; }
std::uint64_t Mesh::hash() const { return data_->hash; }

bool Mesh::has_axis(std::string_view name) const {
  return std::any_of(axes().begin(), axes().end(), [&](const Axis& a) { return a.name == name; });
}

int Mesh::axis(std::string_view name) const {
  std::vector<std::string> names;
  for (int index = 0; index < ndim(); ++index) {
    if (axes()[index].name == name) return index;
    names.push_back(axes()[index].name);
  }
  fail("mesh {} has no axis '{}'; {}", *this, name, suggest(name, names));
}

int Mesh::size(int axis) const {
  require(axis >= 0 && axis < ndim(), "mesh {} has no axis {}", *this, axis);
  return axes()[axis].size;
}

int Mesh::coordinate(int axis) const {
  require(axis >= 0 && axis < ndim(), "mesh {} has no axis {}", *this, axis);
  return static_cast<int>(coordinates_of(rank())[axis]);
}

bool Mesh::contains(int rank) const {
  return rank >= 0 && rank < std::ssize(data_->position_of_rank) &&
         data_->position_of_rank[rank] >= 0;
}

Dims Mesh::coordinates_of(int rank) const {
  require(contains(rank), "rank {} is not a member of mesh {}", rank, *this);
  Dims coordinates(axes().size());
  int rest = data_->position_of_rank[rank];
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    coordinates[axis] = rest % axes()[axis].size;
    rest /= axes()[axis].size;
  }
  return coordinates;
}

int Mesh::rank_at(const Dims& coordinates) const {
  require(coordinates.rank() == ndim(), "{} is not a place in mesh {}", coordinates, *this);
  std::int64_t position = 0;
  for (int axis = 0; axis < ndim(); ++axis) {
    require(coordinates[axis] >= 0 && coordinates[axis] < axes()[axis].size,
            "{} is not a place in mesh {}", coordinates, *this);
    position = position * axes()[axis].size + coordinates[axis];
  }
  return data_->ranks[position];
}

bool Mesh::operator==(const Mesh& other) const {
  return data_ == other.data_ || (hash() == other.hash() && device() == other.device() &&
                                  axes() == other.axes() && ranks() == other.ranks());
}

}  // namespace tessera
