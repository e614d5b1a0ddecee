#include "src/cpu/memory_room.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

namespace tessera::cpu {
namespace {

constexpr std::int64_t kNoLimit = std::int64_t{1} << 60;

// The number after `key` at the start of a line, or without a key the first word of the file.
std::optional<std::int64_t> figure_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  std::int64_t figure = 0;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

// Where one version of control groups keeps its figures.
struct Controller {
  const char* listed_as;
  const char* folder;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
  // The kernel's caches, of file names above all. Version 1 counts them with all else of its own.
  const char* kernel_file;
  const char* kernel_key;
  const char* swap_limit;
  const char* swap_usage;
  bool swap_includes_memory;
};

constexpr Controller kControllers[] = {
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "", "/memory.stat",
     "slab_reclaimable", "/memory.swap.max", "/memory.swap.current", false},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "total_", "/memory.kmem.usage_in_bytes", "", "/memory.memsw.limit_in_bytes",
     "/memory.memsw.usage_in_bytes", true}};

// What is left under the tightest limits so far.
struct Room {
  std::int64_t memory;
  std::int64_t swap;
  std::int64_t both = kNoLimit;
};

std::optional<std::int64_t> left_under(const std::string& limit, const std::string& usage) {
  const std::int64_t most = figure_in(limit).value_or(kNoLimit);
  if (most >= kNoLimit) return std::nullopt;
  return most - figure_in(usage).value_or(0);
}

// Caches count as used, but give way.
std::int64_t caches_of(const Controller& controller, const std::string& folder) {
  std::int64_t bytes =
      figure_in(folder + controller.kernel_file, controller.kernel_key).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    bytes += figure_in(folder + "/memory.stat", controller.stat_prefix + cache).value_or(0);
  }
  return bytes;
}

void narrow_to_group(Room& room, const Controller& controller, const std::string& folder) {
  const auto memory = left_under(folder + controller.limit, folder + controller.usage);
  const std::int64_t caches = memory ? caches_of(controller, folder) : 0;
  if (memory) room.memory = std::min(room.memory, *memory + caches);
  if (room.swap == 0) return;
  const auto swap = left_under(folder + controller.swap_limit, folder + controller.swap_usage);
  if (!swap) return;
  if (controller.swap_includes_memory) {
    room.both = std::min(room.both, *swap + caches);
  } else {
    room.swap = std::clamp<std::int64_t>(*swap, 0, room.swap);
  }
}

// A limit may be set on any group from this process's own up to the top.
void narrow_to_groups(Room& room, const Controller& controller, const std::string& root,
                      std::string path) {
  const std::string top = root + controller.folder;
  narrow_to_group(room, controller, top);
  for (; path.size() > 1 && path[0] == '/'; path.resize(path.rfind('/'))) {
    narrow_to_group(room, controller, top + path);
  }
}

}  // namespace

std::int64_t memory_room(const std::string& root) {
  const std::string host = root + "/proc/meminfo";
  Room room = {figure_in(host, "MemAvailable:").value_or(kNoLimit / 1024) * 1024,
               figure_in(host, "SwapFree:").value_or(0) * 1024};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    line.erase(0, line.find(':'));
    for (const Controller& controller : kControllers) {
      const std::string_view name = controller.listed_as;
      if (!line.starts_with(name)) continue;
      narrow_to_groups(room, controller, root, line.substr(name.size()));
    }
  }
  return std::min(room.memory + room.swap, room.both);
}

}  // namespace tessera::cpu
