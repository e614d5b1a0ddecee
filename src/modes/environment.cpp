// Switches modes on for the whole of `run`, as TESSERA_MODES and TESSERA_TRACE ask.
#include <fmt/ranges.h>
#include <tessera/modes.h>

#include <cstdlib>

#include "collectives/report.h"
#include "src/layout/process.h"
#include "src/layout/scanner.h"

namespace tessera {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::set<Infrastructure> wanted_modes() {
  const std::string text = variable("TESSERA_MODES");
  Scanner in("TESSERA_MODES", text);
  std::set<Infrastructure> wanted;
  for (; !in.at_end(); in.accept(",")) {
    // In the order of `Infrastructure`, after the recorder.
    wanted.insert(Infrastructure(
        1 + in.one_of("mode", {"shadow", "nan", "ops", "flops", "comm", "profile"})));
  }
  if (!variable("TESSERA_TRACE").empty()) wanted.insert(Infrastructure::profile);
  return wanted;
}

std::string trace_path() {
  const std::string given = variable("TESSERA_TRACE");
  return given.empty() ? "tessera-trace.json" : given;
}

void print_on_first(const std::string& text) {
  if (rank() == 0 || this_process.dry_run) fmt::print(stderr, "{}", text);
}

using Program = std::function<void()>;

void run_with_modes(const Program& given) {
  const std::set<Infrastructure> wanted = wanted_modes();
  Program program = given;
  // Puts the program under a mode that is wanted, which then reports.
  const auto add = [&]<class SomeMode>(Infrastructure place, void (*report)(const SomeMode&)) {
    if (!wanted.contains(place)) return;
    program = [inner = std::move(program), place, report] {
      SomeMode mode;
      {
        const ModeScope scope(mode, place);
        inner();
      }
      report(mode);
    };
  };
  // A dry run has no values to check and no times to take.
  if (!this_process.dry_run) {
    add(
        Infrastructure::shadow, +[](const Shadow& /*mode*/) {});
    add(
        Infrastructure::nan, +[](const NanChecker& /*mode*/) {});
  }
  add(
      Infrastructure::ops, +[](const OpRecorder& mode) {
        print_on_first(fmt::format("TESSERA_OPS={}\n", fmt::join(mode.ops(), ",")));
      });
  add(
      Infrastructure::flops, +[](const FlopCounter& mode) { print_on_first(mode.report()); });
  add(
      Infrastructure::comm, +[](const CommCounter& mode) { print_on_first(mode.report()); });
  if (!this_process.dry_run && wanted.contains(Infrastructure::profile)) {
    if (rank() == 0) check_can_write("trace", trace_path());
    add(
        Infrastructure::profile, +[](const Profiler& mode) {
          mode.write(trace_path());
          print_on_first(fmt::format("the trace is in {}\n", trace_path()));
        });
  }
  program();
}

const bool registered = (around_programs = run_with_modes) != nullptr;

}  // namespace
}  // namespace tessera
