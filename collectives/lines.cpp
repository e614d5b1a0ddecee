#include "collectives/lines.h"

#include <unordered_map>

#include "src/layout/hash.h"
#include "strategies/grid.h"

namespace tessera::comm {
namespace {

constexpr std::size_t kMostLines = 1024;

}  // namespace

const Line& line_of(const Mesh& mesh, AxisSet axes, std::string_view doing) {
  thread_local std::unordered_map<std::uint64_t, Line> lines;
  const std::uint64_t hash = mix(mix(mesh.hash(), axes), hash_bytes(doing));
  const std::uint64_t key = mix(mix(hash, this_process.rank), cost_model_version());
  if (const auto found = lines.find(key); found != lines.end()) return found->second;

  const routing::Positions positions(mesh);
  Line line;
  line.others = positions.ranks_along(axes, positions.of_rank(this_process.rank));
  line.group = make_group(line.others);
  std::erase(line.others, this_process.rank);
  line.subject = std::make_shared<const Subject>(
      fmt::format("{} along {} of mesh {}", doing, routing::name_axes(mesh, axes), mesh), hash);
  if (lines.size() >= kMostLines) lines.clear();
  return lines[key] = std::move(line);
}

}  // namespace tessera::comm
