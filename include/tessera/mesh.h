#pragma once

#include <tessera/device.h>
#include <tessera/shape.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

/// The most axes that a mesh may have.
inline constexpr int kMaxAxes = 32;

/// The most ranks that a mesh may have.
inline constexpr int kMaxRanks = 1 << 20;

/// One named direction of a mesh.
struct Axis {
  std::string name;
  int size = 1;

  bool operator==(const Axis&) const = default;
};

struct MeshOptions {
  /// The ranks at each position, last axis fastest. By default all of the job's, in order.
  /// Ranks that are not listed may run the same ops; they hold nothing.
  std::vector<int> ranks = {};
  /// By default `default_device()`.
  std::optional<Device> device = {};
};

/// Ranks arranged along named axes. A cheap, immutable handle; making one sends nothing.
class Mesh {
 public:
  /// `Mesh({{"dp", 2}, {"tp", 2}})`. Throws unless the sizes multiply to the number of ranks.
  explicit Mesh(std::vector<Axis> axes, MeshOptions options = {});
  Mesh(std::initializer_list<Axis> axes, MeshOptions options = {});
  /// The same, on `device`.
  Mesh(std::vector<Axis> axes, Device device);

  /// A mesh of any size that is not checked against the job, to plan for.
  static Mesh imagined(std::vector<Axis> axes, MeshOptions options = {});

  /// The part of this mesh along `names`, in that order, that holds this rank.
  Mesh sub(const std::vector<std::string>& names) const;
  /// The same ranks on another device.
  Mesh to(Device device) const;

  /// Names and sizes.
  const std::vector<Axis>& axes() const;
  /// The number of axes.
  int ndim() const { return static_cast<int>(axes().size()); }
  /// Whether an axis has this name.
  bool has_axis(std::string_view name) const;
  /// The index of an axis. Throws, naming the nearest, if there is none.
  int axis(std::string_view name) const;
  /// The number of ranks.
  int size() const;
  /// The number of ranks along an axis.
  int size(int axis) const;
  int size(std::string_view name) const { return size(axis(name)); }
  /// This rank's position along an axis. Throws if it is not a member.
  int coordinate(int axis) const;
  int coordinate(std::string_view name) const { return coordinate(axis(name)); }
  /// Where the mesh's tensors live.
  Device device() const;

  /// The ranks at each position, last axis fastest.
  const std::vector<int>& ranks() const;
  /// Whether `rank` is a member.
  bool contains(int rank) const;
  /// A member's position along every axis.
  Dims coordinates_of(int rank) const;
  /// The rank at a position.
  int rank_at(const Dims& coordinates) const;

  /// Equal for equal meshes, on every rank.
  std::uint64_t hash() const;
  bool operator==(const Mesh& other) const;

 private:
  struct Data;
  struct Unchecked {};
  Mesh(Unchecked, std::vector<Axis> axes, MeshOptions options);

  std::shared_ptr<const Data> data_;
};

/// Reads `4`, `2x4` or `dp=2,tp=4`. Unnamed axes are named `0`, `1` and so on.
std::vector<Axis> parse_axes(std::string_view text);

/// The text that `parse_axes` reads.
std::string to_string(const Mesh& mesh);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Mesh);
