// `show` and `plan redistribute`: a tensor, and where it is to go.
#include "src/cli/explain/picture.h"
#include "src/io/file.h"
#include "src/layout/scanner.h"
#include "strategies/redistribution_report.h"

namespace tessera::cli {
namespace {

// `4-7` or `0,2,4,6`.
std::vector<int> parse_ranks(std::string_view text) {
  Scanner in("list of ranks", text);
  std::vector<int> ranks;
  do {
    const std::int64_t first = in.integer(0, kMaxRanks - 1);
    const std::int64_t last = in.accept("-") ? in.integer(first, kMaxRanks - 1) : first;
    if (std::ssize(ranks) + last - first >= kMaxRanks) in.refuse("no mesh has so many ranks");
    for (std::int64_t rank = first; rank <= last; ++rank) ranks.push_back(static_cast<int>(rank));
  } while (in.accept(","));
  in.expect_end();
  return ranks;
}

// The tensor as it is, and as it is to be if that is given.
std::vector<Spec> read_specs(const TensorOptions& options) {
  const Mesh mesh = Mesh::imagined(parse_axes(options.mesh), {.device = options.device});
  const Spec from = parse_spec(mesh, options.tensor);
  if (options.to.empty()) return {from};
  const Mesh target =
      Mesh::imagined(parse_axes(options.to_mesh.empty() ? options.mesh : options.to_mesh),
                     {options.to_ranks.empty() ? std::vector<int>() : parse_ranks(options.to_ranks),
                      options.device});
  return {from, with_layout(*from, parse_layout(target, options.to))};
}

std::string cost_of(const RedistributionReport& report) {
  if (report.collectives == 0) return "Nothing is sent.";
  return fmt::format("{} moving {} in all; the lower bound is {}.",
                     count_text(report.collectives, "collective"), bytes_text(report.total_bytes),
                     bytes_text(report.lower_bound_bytes));
}

std::vector<Picture> pictures_of(const std::vector<Spec>& specs) {
  std::vector<Picture> pictures;
  for (const Spec& spec : specs) pictures.emplace_back(*spec);
  return pictures;
}

Json parts_of(const TensorSpec& spec) {
  const Mesh& mesh = spec.layout.mesh();
  Json parts = Json::list();
  for (const int rank : mesh.ranks()) {
    const Box box = spec.box(rank);
    parts.add(Json::object({{"rank", rank},
                            {"coordinates", mesh.coordinates_of(rank)},
                            {"start", box.start},
                            {"shape", box.shape},
                            {"bytes", box.shape.numel() * size_of(spec.dtype)}}));
  }
  Json json = to_json(spec);
  json.add("mesh", to_string(mesh));
  json.add("parts", std::move(parts));
  return json;
}

Json to_json(const std::vector<Spec>& specs, const RedistributionReport& report) {
  return Json::object({{"op", "redistribute"},
                       {"mesh", to_string(specs[0]->layout.mesh())},
                       {"inputs", Json::list({cli::to_json(*specs[0])})},
                       {"outputs", Json::list({cli::to_json(*specs[1])})},
                       {"collectives", report.collectives},
                       {"bytes_received", report.bytes_received},
                       {"total_bytes", report.total_bytes},
                       {"lower_bound_bytes", report.lower_bound_bytes},
                       {"peak_bytes", report.peak_bytes},
                       {"seconds", report.seconds},
                       {"steps", Json::list({report.steps.begin(), report.steps.end()})}});
}

std::string against_bound(const RedistributionReport& report) {
  if (report.total_bytes == report.lower_bound_bytes) return "the lower bound: no plan moves less";
  return fmt::format("{:.2f} times the lower bound, {}",
                     static_cast<double>(report.total_bytes) / report.lower_bound_bytes,
                     bytes_text(report.lower_bound_bytes));
}

}  // namespace

std::string show(const TensorOptions& options, Format format) {
  const std::vector<Spec> specs = read_specs(options);
  const bool moves = specs.size() == 2;
  const std::vector<Picture> pictures = pictures_of(specs);
  const std::string cost = moves ? cost_of(report_redistribution(*specs[0], *specs[1])) : "";
  if (!options.svg.empty()) File(options.svg, "w").write(draw_svg(pictures, cost));

  if (format == Format::json) {
    Json json = parts_of(*specs[0]);
    if (moves) json.add("to", parts_of(*specs[1]));
    return to_string(json) + '\n';
  }
  if (!moves) return draw_text(pictures[0], format);
  return fmt::format("Before: {}\nAfter: {}\n{}\n", draw_text(pictures[0], format),
                     draw_text(pictures[1], format), cost);
}

std::string plan_redistribution(const TensorOptions& options, Format format) {
  require(!options.to.empty(), "plan redistribute needs the placements to go to, such as --to R");
  const std::vector<Spec> specs = read_specs(options);
  const RedistributionReport report = report_redistribution(*specs[0], *specs[1]);
  if (!options.svg.empty()) {
    File(options.svg, "w").write(draw_svg(pictures_of(specs), cost_of(report)));
  }
  if (format == Format::json) return to_string(to_json(specs, report)) + '\n';

  const Mesh& mesh = specs[0]->layout.mesh();
  const Mesh& target = specs[1]->layout.mesh();
  const std::string title =
      mesh == target
          ? fmt::format("redistribute {} → {} on mesh {}", *specs[0], specs[1]->layout, mesh)
          : fmt::format("redistribute {} on mesh {} → {} on mesh {}{}", *specs[0], mesh,
                        specs[1]->layout, target,
                        options.to_ranks.empty() ? "" : " of ranks " + options.to_ranks);
  std::string text = styled(title, kBold, format) + "\n\n";
  for (std::size_t step = 0; step < report.steps.size(); ++step) {
    text += wrapped(fmt::format("{}. {}", step + 1, report.steps[step]), 2, 3);
  }

  const auto figure = [&](std::string_view name, const std::string& value, std::string_view note) {
    text += fmt::format("  {:<12}{:>10}  {}\n", name, value, styled(note, kDim, format));
  };
  text += '\n';
  figure("collectives", std::to_string(report.collectives), "on each rank that takes part");
  figure("moved", bytes_text(report.total_bytes), against_bound(report));
  figure("received", bytes_text(report.bytes_received), "by the rank that receives most");
  figure("peak memory", bytes_text(report.peak_bytes), "source, target and staging, on one rank");
  figure("time", seconds_text(report.seconds), fmt::format("estimated for {}", options.device));
  return text;
}

}  // namespace tessera::cli
