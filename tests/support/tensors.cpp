#include "tests/support/tensors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tessera::test {

Mesh line_mesh() { return Mesh({{"x", world_size()}}); }

std::vector<Mesh> all_meshes() {
  std::vector<Mesh> meshes = {line_mesh()};
  if (world_size() == 4) meshes.push_back(Mesh({{"x", 2}, {"y", 2}}));
  return meshes;
}

int Arbitrary::integer(int low, int high) {
  return low + static_cast<int>(random_() % (high - low + 1));
}

Mesh Arbitrary::mesh() {
  std::vector<Axis> axes;
  int left = world_size();
  for (int count = integer(1, 3); count > 0; --count) {
    int size = count == 1 ? left : integer(1, left);
    while (left % size != 0) --size;
    axes.push_back({std::to_string(axes.size()), size});
    left /= size;
  }
  std::vector<int> ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (one_in(4)) std::shuffle(ranks.begin(), ranks.end(), random_);
  return Mesh(axes, {.ranks = ranks});
}

Shape Arbitrary::shape() {
  Shape shape(integer(0, 3));
  for (std::int64_t& size : shape) size = one_in(25) ? 0 : integer(1, 7);
  return shape;
}

Layout Arbitrary::layout(const Mesh& mesh, const Shape& shape, bool with_pending) {
  std::vector<Placement> placements(mesh.ndim());
  for (Placement& placement : placements) {
    const int pick = integer(with_pending ? -2 : -1, shape.rank() - 1);
    if (pick >= 0) placement = Shard(pick);
    if (pick == -2) placement = Partial();
  }
  const Layout usual(mesh, placements);
  Layout layout = usual;
  for (Split split : usual.splits()) {
    std::shuffle(split.axes.begin(), split.axes.end(), random_);
    layout = layout.with_order(split.dim, split.axes);
    if (one_in(2)) continue;
    std::vector<std::int64_t> cuts = layout.cuts(shape, split.dim);
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i) cuts[i] = integer(0, int(shape[split.dim]));
    std::sort(cuts.begin(), cuts.end());
    layout = layout.with_cuts(split.dim, cuts);
  }
  return layout.fitted(shape);
}

Tensor Arbitrary::small_integers(const Shape& shape, DType dtype) {
  return randint(-4, 5, shape, {.dtype = dtype, .generator = &generator_});
}

Tensor Arbitrary::normal(const Shape& shape, DType dtype) {
  return randn(shape, {.dtype = dtype, .generator = &generator_});
}

// Along each pending axis the first rank holds twice the value and the last its negative.
Tensor place(const Tensor& whole, const Layout& layout) {
  if (layout.pending() != Partial() || whole.dtype() == boolean) return distribute(whole, layout);
  const Mesh& mesh = layout.mesh();
  Tensor part = to_local(distribute(whole.detach(), layout.resolved()));
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!layout.placements()[axis].is_pending() || mesh.size(axis) == 1) continue;
    const int position = mesh.coordinate(axis);
    part = position == 0 ? part * 2 : position == mesh.size(axis) - 1 ? -part : zeros_like(part);
  }
  return from_local(part, layout, {.shape = whole.shape(), .check_replicas = false});
}

std::string difference(const Tensor& got, const Tensor& want, double tolerance) {
  if (got.shape() != want.shape() || got.dtype() != want.dtype()) {
    return fmt::format("got {}{}, wanted {}{}", got.dtype(), got.shape(), want.dtype(),
                       want.shape());
  }
  const auto first_difference = [&]<class T>(T /*kind*/) -> std::string {
    const std::vector<T> a = got.to_vector<T>();
    const std::vector<T> b = want.to_vector<T>();
    for (std::size_t i = 0; i < a.size(); ++i) {
      if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
      if (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= tolerance * (1 + std::abs(b[i])))
        continue;
      return fmt::format("element {} of {} under {} is {}, wanted {}", i, got.shape(), got.layout(),
                         a[i], b[i]);
    }
    return "";
  };
  return is_floating(got.dtype()) ? first_difference(0.0) : first_difference(std::int64_t{0});
}

CommStats traffic_of(const std::function<void()>& work) {
  const CommStats before = comm_stats();
  work();
  return comm_stats() - before;
}

}  // namespace tessera::test
