#include "collectives/report.h"

#include <tessera/error.h>
#include <tessera/memory.h>
#include <tessera/run.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>

#include "collectives/observer.h"
#include "src/layout/json.h"
#include "src/layout/process.h"
#include "strategies/cost.h"

namespace tessera {
namespace {

// Adds up this rank's work by op and line of the program.
class Accounts final : public Observer {
 public:
  void on_collective(const Collective& collective) override {
    Line& line = current_line();
    ++line.traffic.collectives;
    line.traffic.bytes_sent += collective.bytes_sent;
    line.traffic.bytes_received += collective.bytes_received;
    if (asks_to_move(current_caller())) return;
    for (const Moved& moved : collective.tensors) {
      const Traffic cost = estimate_redistribution(*moved.from, *moved.to);
      if (cost.collectives == 0) continue;
      Unasked& entry =
          unasked_[{current_place(), to_string(*moved.from), to_string(moved.to->layout)}];
      ++entry.count;
      entry.bytes_received += cost.bytes_received;
    }
  }

  void on_kernel(double flops) override {
    if (flops > 0) current_line().flops += flops;
  }

  Json report() const {
    Json lines = Json::list();
    double flops = 0;
    for (const auto& [place, line] : lines_) {
      Json json = to_json(place);
      add_figures(json, line);
      lines.add(std::move(json));
      flops += line.flops;
    }
    Json unasked = Json::list();
    for (const auto& [key, entry] : unasked_) {
      Json json = to_json(std::get<Place>(key));
      json.add("from", std::get<1>(key));
      json.add("to", std::get<2>(key));
      json.add("count", entry.count);
      json.add("bytes_received", entry.bytes_received);
      unasked.add(std::move(json));
    }
    Json json = Json::object({{"ranks", world_size()}, {"rank", rank()}});
    add_figures(json, {comm_stats(), flops});
    json.add("peak_bytes",
             std::max(memory_stats(Device::cpu).peak, memory_stats(Device::cuda).peak));
    json.add("lines", std::move(lines));
    json.add("unasked", std::move(unasked));
    return json;
  }

 private:
  // The source line, the op, and whether it is the op's gradient.
  using Place = std::tuple<std::string, std::string, bool>;
  struct Line {
    CommStats traffic;
    double flops = 0;
  };
  struct Unasked {
    std::int64_t count = 0;
    std::int64_t bytes_received = 0;
  };

  static Place current_place() {
    const Caller& caller = current_caller();
    return {caller.site.file != nullptr ? to_string(caller.site) : "", std::string(caller.op),
            caller.is_backward};
  }
  Line& current_line() { return lines_[current_place()]; }

  static Json to_json(const Place& place) {
    const auto& [site, op, is_backward] = place;
    return Json::object({{"op", op}, {"backward", is_backward}, {"site", site}});
  }

  static void add_figures(Json& json, const Line& line) {
    json.add("collectives", line.traffic.collectives);
    json.add("bytes_sent", line.traffic.bytes_sent);
    json.add("bytes_received", line.traffic.bytes_received);
    json.add("flops", line.flops);
  }

  std::map<Place, Line> lines_;
  std::map<std::tuple<Place, std::string, std::string>, Unasked> unasked_;
};

// Empty if this rank writes none.
std::string report_path() {
  constexpr std::string_view kRank = "{rank}";
  const char* given = std::getenv("TESSERA_REPORT");
  std::string path = given != nullptr ? given : "";
  const std::size_t place = path.find(kRank);
  if (place != std::string::npos) return path.replace(place, kRank.size(), std::to_string(rank()));
  return rank() == 0 || this_process.dry_run ? path : "";
}

}  // namespace

bool asks_to_move(const Caller& caller) {
  constexpr std::array<std::string_view, 9> kCalls = {
      "redistribute", "start_redistribute", "distribute", "full_tensor", "to_local",
      "broadcast",    "all_reduce",         "send",       "receive"};
  return std::find(kCalls.begin(), kCalls.end(), caller.op) != kCalls.end();
}

void check_can_write(std::string_view what, const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "a");
  if (file == nullptr) fail("cannot write the {} to '{}': {}", what, path, std::strerror(errno));
  std::fclose(file);
}

constinit Runner around_programs = [](const std::function<void()>& program) { program(); };

void run_with_report(const std::function<void()>& program) {
  const std::string path = report_path();
  if (path.empty() && !this_process.dry_run) return around_programs(program);
  if (!path.empty()) check_can_write("report", path);
  Accounts accounts;
  around_programs(program);
  std::FILE* file = path.empty() ? stderr : std::fopen(path.c_str(), "w");
  if (file == nullptr) fail("cannot write the report to '{}': {}", path, std::strerror(errno));
  fmt::print(file, "{}\n", accounts.report());
  if (file != stderr) std::fclose(file);
}

}  // namespace tessera
