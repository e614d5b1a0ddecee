#include "src/io/team.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <numeric>

#include "collectives/checks.h"
#include "collectives/summaries.h"
#include "src/array/elementwise.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/layout/process.h"

namespace tessera::io {
namespace {

std::vector<int> sorted(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

// Overwrites `bytes` with those of the first rank on which they do not start with a zero.
void take_first_marked(const Mesh& mesh, void* bytes, std::int64_t count) {
  const auto first_marked = [](const Array& merged, const Array& parts) {
    std::int64_t part = 0;
    while (part + 1 < parts.size(0) && *parts.select(0, part).data() == std::byte{0}) ++part;
    copy(merged, parts.select(0, part));
  };
  download(bytes,
           merge_summaries(mesh, 1, upload(bytes, {count}, u8, Device::cpu), 0, first_marked));
}

std::string describe(const std::string& name, const Tensor& tensor, bool with_values) {
  TensorImpl& impl = current(tensor);
  if (impl.spec->layout.has_mesh()) {
    return fmt::format("'{}' as {} on mesh {}", name, *impl.spec, tensor.mesh());
  }
  if (!with_values) return name;
  require(!impl.is_rank_local,
          "'{}' came from `to_local`, so it differs between ranks: say how it lies on the mesh "
          "with `from_local`",
          name);
  return fmt::format("'{}' as {} with values that hash to {:016x}", name, *impl.spec,
                     content_hash(impl));
}

}  // namespace

Team::Team(std::vector<int> ranks)
    : mesh_(Mesh::imagined({{"rank", static_cast<int>(ranks.size())}}, {ranks, Device::cpu})) {}

Team Team::job() {
  std::vector<int> ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return Team(std::move(ranks));
}

Team Team::of(std::span<const Tensor> tensors) {
  const Mesh* first = nullptr;
  for (const Tensor& tensor : tensors) {
    if (!tensor.layout().has_mesh()) continue;
    const Mesh& mesh = tensor.mesh();
    if (first == nullptr) first = &mesh;
    if (mesh != *first && sorted(mesh.ranks()) != sorted(first->ranks())) return job();
  }
  return Team(first != nullptr ? sorted(first->ranks()) : std::vector{rank()});
}

bool Team::leads() const { return rank() == ranks()[0] || this_process.dry_run; }

std::optional<Team::Said> Team::first_of(const std::string& text) const {
  if (mesh_.size() == 1 || this_process.dry_run) {
    if (text.empty()) return std::nullopt;
    return Said{ranks()[0], text};
  }
  struct Notice {
    std::array<bool, 4> speaks;
    std::int32_t rank;
    std::int64_t length;
  } notice{{!text.empty()}, rank(), std::ssize(text)};
  take_first_marked(mesh_, &notice, sizeof(notice));
  if (!notice.speaks[0]) return std::nullopt;
  std::string marked = notice.rank == rank() ? '!' + text : std::string(notice.length + 1, '\0');
  take_first_marked(mesh_, marked.data(), std::ssize(marked));
  return Said{notice.rank, marked.substr(1)};
}

std::optional<std::string> Team::first_failure(const std::function<void()>& work) const {
  const std::optional<std::string> own = failure_of(work);
  const std::optional<Said> first = first_of(own ? ' ' + *own : "");
  if (!first) return std::nullopt;
  if (first->rank == ranks()[0]) return first->text.substr(1);
  return fmt::format("on rank {}:{}", first->rank, first->text);
}

void Team::together(const std::function<void()>& work) const {
  if (const std::optional<std::string> failure = first_failure(work)) throw Error(*failure);
}

std::string Team::from_leader(const std::function<std::string()>& work) const {
  std::string text;
  together([&] {
    if (leads()) text = work();
  });
  const std::optional<Said> said = first_of(text);
  return said ? said->text : "";
}

std::vector<std::uint64_t> Team::gather(const std::vector<std::uint64_t>& numbers) const {
  std::vector<std::uint64_t> all(numbers.size() * ranks().size());
  const Array own = upload(numbers.data(), {std::ssize(numbers)}, i64, Device::cpu);
  download(all.data(), gather_summaries(mesh_, 1, own, 0));
  return all;
}

void Team::check_same(const std::vector<std::string>& lines) const {
  constexpr std::string_view kEnd = "nothing more";
  std::string own;
  for (const std::string& line : lines) own.append(line) += '\0';
  own.append(kEnd) += '\0';
  const std::string leaders = first_of(leads() ? own : "")->text;
  const auto ends = std::mismatch(own.begin(), own.end(), leaders.begin(), leaders.end());
  std::string problem;
  if (own != leaders) {
    const std::size_t line = std::string_view(own.begin(), ends.first).rfind('\0') + 1;
    problem = fmt::format("the ranks disagree: rank {} has {:.300}, but rank {} has {:.300}",
                          ranks()[0], leaders.c_str() + line, rank(), own.c_str() + line);
  }
  if (const std::optional<Said> first = first_of(problem)) throw Error(first->text);
}

std::vector<bool> Team::agree_on(const NamedTensors& tensors,
                                 std::vector<std::string> lines) const {
  std::string meshes;
  together([&] {
    check_before_read();
    for (const auto& [name, tensor] : tensors) {
      lines.push_back(describe(name, tensor, mesh_.size() > 1));
      const std::uint64_t hash = tensor.layout().has_mesh() ? tensor.mesh().hash() : 0;
      meshes.append(reinterpret_cast<const char*>(&hash), sizeof(hash));
    }
  });
  check_same(lines);
  if (tensors.empty()) return {};

  const std::string leaders = first_of(leads() ? meshes : "")->text;
  if (any(meshes != leaders)) check_copies(tensors);
  std::vector<bool> is_leaders;
  for (std::size_t at = 0; at < meshes.size(); at += sizeof(std::uint64_t)) {
    is_leaders.push_back(std::memcmp(&meshes[at], &leaders[at], sizeof(std::uint64_t)) == 0);
  }
  return is_leaders;
}

// Ranks at one position of their meshes must hold the same part.
void Team::check_copies(const NamedTensors& tensors) const {
  constexpr std::uint64_t kNowhere = ~std::uint64_t{0};
  std::vector<std::uint64_t> own;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.layout().has_mesh() || tensor.mesh().size() == mesh_.size()) {
      own.insert(own.end(), {kNowhere, 0});
      continue;
    }
    const std::vector<int>& members = tensor.mesh().ranks();
    const auto position = std::find(members.begin(), members.end(), rank());
    own.push_back(position == members.end() ? kNowhere : position - members.begin());
    own.push_back(content_hash(current(resolve(tensor))));
  }
  const std::vector<std::uint64_t> all = gather(own);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    std::map<std::uint64_t, std::size_t> first_at;
    for (std::size_t member = 0; member < ranks().size(); ++member) {
      const std::uint64_t* said = &all[member * own.size() + 2 * i];
      if (said[0] == kNowhere) continue;
      const std::size_t first = first_at.emplace(said[0], member).first->second;
      require(said[1] == all[first * own.size() + 2 * i + 1],
              "ranks {} and {} have different values of '{}', each on its own sub-mesh, and one "
              "name can hold only one: make them one tensor of the whole mesh",
              ranks()[first], ranks()[member], tensors[i].first);
    }
  }
}

}  // namespace tessera::io
