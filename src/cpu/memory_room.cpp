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
};

constexpr Controller kControllers[] = {
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "total_"}};

// Cached files count as used, but give way.
std::int64_t room_in_group(const Controller& controller, const std::string& folder) {
  const std::int64_t limit = figure_in(folder + controller.limit).value_or(kNoLimit);
  if (limit >= kNoLimit) return kNoLimit;
  std::int64_t room = limit - figure_in(folder + controller.usage).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    room += figure_in(folder + "/memory.stat", controller.stat_prefix + cache).value_or(0);
  }
  return room;
}

// A limit may be set on any group from this process's own up to the top.
std::int64_t room_in_groups(const Controller& controller, const std::string& root,
                            std::string path) {
  const std::string top = root + controller.folder;
  std::int64_t room = room_in_group(controller, top);
  for (; path.size() > 1 && path[0] == '/'; path.resize(path.rfind('/'))) {
    room = std::min(room, room_in_group(controller, top + path));
  }
  return room;
}

}  // namespace

std::int64_t memory_room(const std::string& root) {
  const std::string host = root + "/proc/meminfo";
  std::int64_t room = figure_in(host, "MemAvailable:").value_or(kNoLimit / 1024) * 1024;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    line.erase(0, line.find(':'));
    for (const Controller& controller : kControllers) {
      const std::string_view name = controller.listed_as;
      if (!line.starts_with(name)) continue;
      room = std::min(room, room_in_groups(controller, root, line.substr(name.size())));
    }
  }
  return room + figure_in(host, "SwapFree:").value_or(0) * 1024;
}

}  // namespace tessera::cpu
