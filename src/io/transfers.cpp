#include "src/io/transfers.h"

#include <tessera/autograd.h>

#include <algorithm>
#include <numeric>

#include "collectives/checks.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/dispatch/writes.h"
#include "src/io/draft.h"
#include "src/io/grid.h"
#include "src/layout/hash.h"
#include "src/layout/process.h"

namespace tessera::io {
namespace {

// The part of a region that `box` of its tensor is.
Slice slice_at(const Region& region, const Box& box) {
  Slice slice = region.slice;
  slice.box.shape = reordered(box.shape, region.order);
  for (int dim = 0; dim < region.order.rank(); ++dim) {
    slice.box.start[dim] += box.start[region.order[dim]];
  }
  return slice;
}

void check_read(const FileRead& read) {
  const Region& region = read.region;
  const TensorSpec& spec = *region.tensor.impl().spec;
  const DType stored = region.slice.encoding.dtype;
  const std::string& path = read.file.path();
  require(is_floating(spec.dtype) ||
              (!is_floating(stored) && (spec.dtype != boolean || stored == boolean)),
          "{} of '{}' is {}, and cannot be read into a tensor of {}", region.name, path, stored,
          spec.dtype);
  require(read.file.size() == read.file_size,
          "'{}' had {} bytes when it was opened, and now has {}", path, read.file_size,
          read.file.size());
  at_place(fmt::format("{} of '{}'", region.name, path), [&] {
    check_overwritable(region.tensor);
    if (stored != boolean || !spec.is_member(rank()) || this_process.dry_run) return;
    check_slice(Source::of(read.file), slice_at(region, spec.box(rank())));
  });
}

// Without pending axes, and cut along the file's first dimension if its parts would otherwise take
// a system call for every few bytes.
Layout layout_for_writing(const Region& region) {
  constexpr std::int64_t kMostShortRuns = 4096;
  const TensorSpec& spec = *region.tensor.impl().spec;
  if (spec.layout.splits().empty()) return spec.layout.resolved();
  const Mesh& mesh = spec.layout.mesh();
  const Slice first = slice_at(region, spec.box(mesh.ranks()[0]));
  const std::int64_t run = run_bytes(first);
  if (run >= kShortestRun || first.box.shape[0] < mesh.size() ||
      first.box.shape.numel() * first.encoding.bytes <= kMostShortRuns * run) {
    return spec.layout.resolved();
  }
  return {mesh, std::vector<Placement>(mesh.ndim(), Shard(static_cast<int>(region.order[0])))};
}

void write_own_pieces(const File& file, const Region& region, const TensorImpl& tensor,
                      const Team& team, std::size_t turn) {
  const TensorSpec& spec = *tensor.spec;
  const int outer_dim = region.order.empty() ? 0 : static_cast<int>(region.order[0]);
  const Grid grid = Grid::divide(spec, team.ranks(), outer_dim, turn);
  for (std::size_t i = 0; i < grid.writers.size(); ++i) {
    if (grid.writers[i] != rank()) continue;
    const Box piece = grid.piece(i);
    const Array part = tensor.local.crop(relative_to(piece, spec.box(rank()).start));
    write_slice(file, slice_at(region, piece), part.permute(region.order));
  }
}

void write_with(const Team& team, const std::string& path, const std::string& header,
                const std::vector<Region>& regions) {
  NamedTensors named;
  for (const Region& region : regions) named.emplace_back(region.name, region.tensor);
  const std::vector<bool> is_written =
      team.agree_on(named, {fmt::format("the path '{}'", path),
                            fmt::format("a header that hashes to {:016x}", hash_bytes(header))});

  std::optional<Draft> draft;
  const std::string draft_path = team.from_leader([&]() -> std::string {
    check_replaceable(path);
    return this_process.dry_run ? "" : draft.emplace(path, header).hidden_path();
  });
  std::optional<File> file;
  std::optional<std::string> own_failure;
  // A rank that has failed goes on with the collectives, and writes nothing more.
  const auto try_to = [&](const std::function<void()>& work) {
    if (!own_failure && !this_process.dry_run) own_failure = failure_of(work);
  };
  try_to([&] {
    at_place("all ranks must share the folder", [&] { file.emplace(draft_path, "r+be"); });
  });
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Tensor placed = relayout(regions[i].tensor, layout_for_writing(regions[i]));
    if (is_written[i]) try_to([&] { write_own_pieces(*file, regions[i], placed.impl(), team, i); });
  }
  try_to([&] {
    file->sync();
    check_before_read();
  });
  file.reset();

  const std::optional<std::string> failure = team.first_failure([&] {
    if (own_failure) throw Error(*own_failure);
  });
  team.together([&] {
    if (draft && !failure) draft->publish();
    draft.reset();
  });
  if (failure) throw Error(*failure);
}

}  // namespace

void check_overwritable(const Tensor& target) {
  const NoGrad no_grad;
  check_writable(target);
}

void overwrite(const Tensor& target, std::uint64_t lineage,
               const std::function<void(const Box&, const Array&)>& fill) {
  const NoGrad no_grad;
  check_writable(target);
  const TensorSpec& spec = *target.impl().spec;
  const bool is_pending = spec.layout.pending().has_value();
  const Tensor whole =
      is_pending ? allocate_tensor(with_layout(spec, spec.layout.resolved()), lineage) : target;
  if (spec.is_member(rank()) && !this_process.dry_run) {
    fill(whole.impl().spec->box(rank()), whole.impl().local);
  }
  if (is_pending) {
    write(target, whole);
  } else {
    note_write(target, lineage, false);
  }
}

Tensor allocate_for(const Shape& shape, DType stored, const Layout& layout,
                    const LoadOptions& options) {
  require(!layout.has_mesh() || !options.device || *options.device == layout.mesh().device(),
          "a tensor lives where its mesh does, and that is not on {}",
          options.device.value_or(Device::cpu));
  const Device device = options.device.value_or(default_device());
  return allocate_tensor(make_spec(shape, options.dtype.value_or(stored), layout, device), 0);
}

Dims order_of(int rank, bool transposed) {
  require(!transposed || rank >= 2, "only a tensor of two or more dimensions can be transposed");
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (transposed) std::swap(order[rank - 2], order[rank - 1]);
  return order;
}

Dims reordered(const Dims& dims, const Dims& order) {
  Dims result;
  for (const std::int64_t dim : order) result.push_back(dims[dim]);
  return result;
}

void read_regions(const std::vector<FileRead>& reads, std::uint64_t fingerprint) {
  std::vector<Tensor> targets;
  targets.reserve(reads.size());
  for (const FileRead& read : reads) targets.push_back(read.region.tensor);
  const Team team = Team::of(targets);
  const auto together = [&](const std::function<void()>& work) {
    team.has_this_rank() ? team.together(work) : work();
  };
  // A compiled function may still owe the tensors collectives.
  run_recorded("a tensor was read from a file");
  if (team.has_this_rank()) {
    team.check_same({fmt::format("a file whose header hashes to {:016x}", fingerprint)});
  }
  together([&] {
    for (const FileRead& read : reads) check_read(read);
  });
  together([&] {
    for (const FileRead& read : reads) {
      const Region& region = read.region;
      const std::uint64_t place =
          mix(mix(fingerprint, hash_bytes(region.name)), region.slice.offset);
      overwrite(region.tensor, mix_all(mix_all(place, region.slice.box.start), region.order),
                [&](const Box& box, const Array& local) {
                  read_slice(Source::of(read.file), slice_at(region, box),
                             local.permute(region.order));
                });
    }
  });
}

void write_regions(const std::string& path, const std::string& header,
                   std::vector<Region> regions) {
  std::vector<Tensor> tensors;
  for (Region& region : regions) {
    region.tensor = unwrapped(region.tensor);
    current(region.tensor);
    tensors.push_back(region.tensor);
  }
  const Team team = Team::of(tensors);
  if (!team.has_this_rank()) return;
  at_place(fmt::format("cannot save '{}'", path), [&] { write_with(team, path, header, regions); });
}

}  // namespace tessera::io
