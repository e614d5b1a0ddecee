#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "src/cli/explain/text.h"
#include "src/io/file.h"

namespace tessera::cli {
namespace {

constexpr std::size_t kMostLines = 12;
constexpr std::size_t kMostHighlights = 5;

void run_to_end(std::vector<std::string> command) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start '{}': {}", command[0], std::strerror(error));

  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) fail("'{}' was ended: {}", command[0], strsignal(WTERMSIG(status)));
  require(WEXITSTATUS(status) == 0,
          "'{}' failed with status {}; in a dry run every value that it reads is 0", command[0],
          WEXITSTATUS(status));
}

Json report_of(const DryRunOptions& options) {
  // A file in memory, which the program inherits and which needs no removing.
  const int descriptor = memfd_create("report", 0);
  require(descriptor >= 0, "cannot make a file for the report: {}", std::strerror(errno));
  const std::string path = fmt::format("/dev/fd/{}", descriptor);
  setenv("TESSERA_DRY_RUN", std::to_string(options.ranks).c_str(), 1);
  setenv("TESSERA_DRY_RUN_RANK", std::to_string(options.rank).c_str(), 1);
  setenv("TESSERA_DRY_RUN_DEVICE", to_string(options.device).c_str(), 1);
  setenv("TESSERA_REPORT", path.c_str(), 1);
  run_to_end(options.command);
  const std::string report = File(path, "r").read_rest();
  close(descriptor);
  require(!report.empty(), "'{}' gave no report: a dry run needs a program that calls tessera::run",
          options.command[0]);
  return parse_json(report);
}

// The entries in which `key` is not zero, largest first.
std::vector<Json> largest(const Json& entries, std::string_view key, std::string_view order) {
  std::vector<Json> chosen = entries.items();
  std::erase_if(chosen, [&](const Json& entry) { return entry.at(key).real() == 0; });
  std::stable_sort(chosen.begin(), chosen.end(), [&](const Json& a, const Json& b) {
    return a.at(order).real() > b.at(order).real();
  });
  return chosen;
}

class Sections {
 public:
  Sections(Format format, bool lists_all) : format_(format), lists_all_(lists_all) {}

  // A table of the first `most` entries, which start with their op and line.
  template <class CellsOf>
  std::string table(std::string_view title, std::vector<std::string> headings,
                    const std::vector<Json>& entries, std::size_t most,
                    const CellsOf& cells_of) const {
    if (entries.empty()) return "";
    headings.insert(headings.begin(), {"op", "line"});
    Table table(std::move(headings));
    const std::size_t shown = lists_all_ ? entries.size() : std::min(entries.size(), most);
    for (std::size_t i = 0; i < shown; ++i) {
      const Json& entry = entries[i];
      std::vector<std::string> cells = cells_of(entry);
      cells.insert(cells.begin(),
                   {entry.at("op").text() + (entry.at("backward").flag() ? " (gradient)" : ""),
                    entry.at("site").text()});
      table.add(std::move(cells));
    }
    std::string text = '\n' + styled(title, kBold, format_) + '\n' + table.render(format_);
    if (shown == entries.size()) return text;
    return text +
           styled(fmt::format("  and {} more; --all lists them", entries.size() - shown), kDim,
                  format_) +
           '\n';
  }

 private:
  Format format_;
  bool lists_all_;
};

std::string bytes_in(const Json& entry, std::string_view key) {
  return bytes_text(entry.at(key).integer());
}

}  // namespace

std::string dry_run(const DryRunOptions& options, Format format) {
  require(!options.command.empty(),
          "name the program after `--`, as in `tessera dry-run --ranks 4 -- ./train`");
  require(options.rank >= 0 && options.rank < options.ranks, "a job of {} has no rank {}",
          count_text(options.ranks, "rank"), options.rank);
  const Json report = report_of(options);
  if (format == Format::json) return to_string(report) + '\n';

  using Cells = std::vector<std::string>;
  const Sections sections(format, options.all_lines);
  std::string text = fmt::format(
      "{}\n  {}, receiving {} and sending {}\n  {} in products, attention, convolutions and "
      "factorizations\n  {} of tensors at the peak\n",
      styled(fmt::format("Dry run as rank {} of {}", options.rank, options.ranks), kBold, format),
      count_text(report.at("collectives").integer(), "collective"),
      bytes_in(report, "bytes_received"), bytes_in(report, "bytes_sent"),
      flops_text(report.at("flops").real()), bytes_in(report, "peak_bytes"));
  text +=
      sections.table("Collectives", {">count", ">received", ">sent"},
                     largest(report.at("lines"), "collectives", "bytes_received"), kMostLines,
                     [](const Json& line) {
                       return Cells{to_string(line.at("collectives")),
                                    bytes_in(line, "bytes_received"), bytes_in(line, "bytes_sent")};
                     });
  text += sections.table(
      "Arithmetic", {">work"}, largest(report.at("lines"), "flops", "flops"), kMostHighlights,
      [](const Json& line) { return Cells{flops_text(line.at("flops").real())}; });
  return text + sections.table("Largest redistributions that the program did not ask for",
                               {"tensor", "to", ">count", ">received"},
                               largest(report.at("unasked"), "count", "bytes_received"),
                               kMostHighlights, [](const Json& move) {
                                 return Cells{move.at("from").text(), move.at("to").text(),
                                              to_string(move.at("count")),
                                              bytes_in(move, "bytes_received")};
                               });
}

}  // namespace tessera::cli
