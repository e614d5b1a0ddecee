#include <tessera/models/pretrained.h>

#include <algorithm>
#include <cmath>

#include "src/cli/explain/splits.h"
#include "src/cli/explain/text.h"
#include "src/layout/scanner.h"

namespace tessera::cli {
namespace {

constexpr std::int64_t kUsualLength = 4096;
constexpr std::size_t kMostShown = 8;

// A bare number is refused: nobody means 80 bytes.
std::int64_t parse_bytes(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char letter) { return std::tolower(letter); });
  Scanner in("--memory", text);
  const double number = in.real();
  if (!(number > 0)) in.refuse("expected a positive size, such as 80GB");
  if (in.at_end()) in.refuse("expected a unit, as in 80GB or 64GiB");
  const std::size_t unit =
      in.one_of("unit", {"kb", "mb", "gb", "tb", "kib", "mib", "gib", "tib", "k", "m", "g", "t"});
  in.expect_end();
  return static_cast<std::int64_t>(
      std::min(0x1p62, number * std::pow(unit < 4 ? 1000 : 1024, unit % 4 + 1)));
}

Job job_of(const AdviseOptions& options) {
  Job job = {models::read_config(options.config), options.ranks, options.device};
  job.batch = options.batch.value_or(options.ranks);
  job.length = options.length.value_or(std::min(job.model.context, kUsualLength));
  require(job.length <= job.model.context, "--context is {}, but the model takes at most {} tokens",
          job.length, job.model.context);
  job.memory = options.memory.empty() ? INT64_MAX : parse_bytes(options.memory);
  job.bf16 = options.bf16;
  return job;
}

std::string mesh_text(const SplitCost& split) { return to_string(Mesh::imagined(split.axes)); }

Json to_json(const Job& job, const std::vector<SplitCost>& splits) {
  Json list = Json::list();
  for (const SplitCost& split : splits) {
    Json json = Json::object({{"mesh", mesh_text(split)},
                              {"fits", job.fits(split)},
                              {"recompute", split.recomputes},
                              {"sequence_parallel", split.splits_layers()},
                              {"state_bytes", split.state_bytes}});
    if (split.peak_bytes > 0) {
      json.add("peak_bytes", split.peak_bytes);
      json.add("collectives", split.traffic.collectives);
      json.add("bytes_received", split.traffic.bytes_received);
      json.add("compute_seconds", split.compute_seconds);
      json.add("communication_seconds", split.traffic.seconds);
      json.add("seconds", split.seconds());
    }
    list.add(std::move(json));
  }
  return Json::object({{"ranks", job.ranks},
                       {"batch", job.batch},
                       {"context", job.length},
                       {"not_tried", static_cast<std::int64_t>(count_splits(job) - splits.size())},
                       {"splits", list}});
}

std::vector<std::string> cells_of(const Job& job, const SplitCost& split, bool is_best) {
  std::vector<std::string> cells = {is_best           ? "✓"
                                    : job.fits(split) ? ""
                                                      : "✗",
                                    mesh_text(split), split.recomputes ? "yes" : "",
                                    bytes_text(split.state_bytes)};
  if (split.peak_bytes > 0) {
    cells.insert(cells.end(),
                 {bytes_text(split.peak_bytes), bytes_text(split.traffic.bytes_received),
                  seconds_text(split.compute_seconds), seconds_text(split.traffic.seconds),
                  seconds_text(split.seconds())});
  }
  cells.resize(9);
  return cells;
}

std::string verdict(const Job& job, const SplitCost& best) {
  if (!job.fits(best)) {
    return fmt::format("No split fits {}: try more ranks{} or a smaller --batch or --context.",
                       bytes_text(job.memory), job.bf16 ? "" : ", --bf16");
  }
  return fmt::format("Train with --mesh {} --batch {} --context {}{}{}{}", mesh_text(best),
                     job.batch, job.length, best.splits_layers() ? " --sequence-parallel" : "",
                     best.recomputes ? " --recompute" : "", job.bf16 ? " --bf16" : "");
}

}  // namespace

std::string advise(const AdviseOptions& options, Format format) {
  const Job job = job_of(options);
  const std::vector<SplitCost> splits = rank_splits(job);
  if (format == Format::json) return to_string(to_json(job, splits)) + '\n';

  const std::size_t fitting = std::count_if(
      splits.begin(), splits.end(), [&](const SplitCost& split) { return job.fits(split); });
  const std::size_t shown = options.all_splits
                                ? splits.size()
                                : std::min(kMostShown, fitting > 0 ? fitting : splits.size());
  Table table(
      {"", "mesh", "recompute", ">state", ">peak", ">received", ">compute", ">exchange", ">step"});
  for (std::size_t i = 0; i < shown; ++i) {
    const bool is_best = i == 0 && fitting > 0;
    table.add(cells_of(job, splits[i], is_best), is_best ? kGreen : "");
  }
  std::string text =
      styled(
          fmt::format("A training step of {} of {} on {} ({})", count_text(job.batch, "sequence"),
                      count_text(job.length, "token"), count_text(job.ranks, "rank"), job.device),
          kBold, format) +
      '\n' + table.render(format);
  if (shown < splits.size()) {
    text += styled(fmt::format("  {} of {} fit; --all lists them all", fitting,
                               count_text(std::ssize(splits), "split")),
                   kDim, format) +
            '\n';
  }
  if (const std::size_t all = count_splits(job); all > splits.size()) {
    text +=
        styled(fmt::format("  {} more were not tried", all - splits.size()), kDim, format) + '\n';
  }
  return text + '\n' + verdict(job, splits[0]) + '\n';
}

}  // namespace tessera::cli
