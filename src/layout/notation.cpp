// The text form of dtypes, meshes, layouts and tensors, which errors, logs, tests and the CLI
// share.
#include <fmt/ranges.h>
#include <tessera/error.h>
#include <tessera/extend/spec.h>

#include <limits>
#include <map>

#include "src/layout/scanner.h"

namespace tessera {
namespace {

using Words = std::vector<std::string>;
constexpr std::int64_t kAnySize = std::numeric_limits<std::int64_t>::max();

// Each list is in the order of its enumeration.
Words dtype_names() {
  return {"f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "u8", "bool"};
}
Words device_names() { return {"cpu", "cuda"}; }
Words reduce_names() { return {"sum", "avg", "prod", "max", "min", "all", "any"}; }
Words placement_names() { return {"R", "S", "P", "N"}; }

template <class Enum>
Enum parse_word(std::string_view kind, std::string_view text, const Words& names) {
  Scanner in(kind, text);
  const auto value = static_cast<Enum>(in.one_of(kind, names));
  in.expect_end();
  return value;
}

std::vector<std::int64_t> read_sizes(Scanner& in, std::string_view separator, int most,
                                     std::string_view what) {
  std::vector<std::int64_t> sizes;
  if (in.accept("]")) return sizes;
  do {
    sizes.push_back(in.integer(0, kAnySize));
    if (std::ssize(sizes) > most) in.refuse(fmt::format("expected at most {} {}", most, what));
  } while (in.accept(separator));
  if (!in.accept("]")) in.refuse(fmt::format("expected '{}' or ']'", separator));
  return sizes;
}

Placement read_placement(Scanner& in) {
  const auto kind = static_cast<Placement::Kind>(in.one_of("placement", placement_names(), false));
  if (kind == Placement::Kind::replicate) return Replicate();
  if (kind == Placement::Kind::shard) {
    return Shard(static_cast<int>(in.integer(-kMaxRank, kMaxRank - 1)));
  }
  Placement pending{.kind = kind};
  if (kind == Placement::Kind::partial) {
    if (!in.accept("(")) return pending;
    pending.reduce = static_cast<Reduce>(in.one_of("combiner", reduce_names()));
  } else {
    in.expect("(");
    pending.order = in.real();
  }
  in.expect(")");
  return pending;
}

Layout read_layout(const Mesh& mesh, Scanner& in) {
  std::vector<Placement> placements;
  std::map<int, std::map<std::int64_t, int>> axis_at_depth;
  std::map<int, std::vector<std::int64_t>> cuts;
  do {
    const int axis = static_cast<int>(placements.size());
    const Placement placement = placements.emplace_back(read_placement(in));
    if (axis == mesh.ndim()) in.refuse(fmt::format("mesh {} has no axis left for this", mesh));
    if (!placement.is_shard()) continue;
    if (in.accept("@")) axis_at_depth[placement.dim][in.integer(0, mesh.ndim() - 1)] = axis;
    if (in.accept("[")) {
      if (cuts.contains(placement.dim)) in.refuse("this dimension has its cuts already");
      cuts[placement.dim] = read_sizes(in, ":", mesh.size() + 1, "cut points");
    }
  } while (in.accept(","));
  in.expect_end();
  if (std::ssize(placements) < mesh.ndim()) {
    in.refuse(
        fmt::format("mesh {} needs one placement for each of its {} axes", mesh, mesh.ndim()));
  }

  Layout layout(mesh, std::move(placements));
  for (const auto& [dim, by_depth] : axis_at_depth) {
    std::vector<int> order;
    for (const auto& [depth, axis] : by_depth) order.push_back(axis);
    layout = layout.with_order(dim, order);
  }
  for (auto& [dim, points] : cuts) layout = layout.with_cuts(dim, std::move(points));
  return layout;
}

}  // namespace

std::string to_string(DType dtype) { return dtype_names()[static_cast<int>(dtype)]; }
std::string to_string(Device device) { return device_names()[static_cast<int>(device)]; }
std::string to_string(Reduce reduce) { return reduce_names()[static_cast<int>(reduce)]; }

DType parse_dtype(std::string_view text) { return parse_word<DType>("dtype", text, dtype_names()); }

Device parse_device(std::string_view text) {
  // By its spelling, the nearest word is the wrong one.
  require(text != "gpu", "unknown device 'gpu'; did you mean 'cuda'?");
  return parse_word<Device>("device", text, device_names());
}

std::string to_string(const Scalar& scalar) {
  if (scalar.dtype() == boolean) return fmt::to_string(scalar.as<bool>());
  if (scalar.dtype() == i64) return fmt::to_string(scalar.as<std::int64_t>());
  const std::string text = fmt::to_string(scalar.as<double>());
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

std::string to_string(const Mesh& mesh) {
  Words sizes;
  Words named;
  bool has_names = false;
  for (const Axis& axis : mesh.axes()) {
    has_names |= axis.name != std::to_string(sizes.size());
    sizes.push_back(std::to_string(axis.size));
    named.push_back(fmt::format("{}={}", axis.name, axis.size));
  }
  return fmt::format("{}", has_names ? fmt::join(named, ",") : fmt::join(sizes, "x"));
}

std::vector<Axis> parse_axes(std::string_view text) {
  Scanner in("mesh", text);
  if (in.at_end()) in.refuse("expected sizes such as 4, 2x4 or dp=2,tp=4");
  const bool has_names = in.at_letter();
  std::vector<Axis> axes;
  do {
    if (axes.size() == kMaxAxes) in.refuse(fmt::format("a mesh has at most {} axes", kMaxAxes));
    Axis& axis = axes.emplace_back(Axis{std::to_string(axes.size())});
    if (has_names) {
      axis.name = in.word();
      in.expect("=");
    }
    axis.size = static_cast<int>(in.integer(1, kMaxRanks));
  } while (in.accept(has_names ? "," : "x"));
  if (!in.at_end()) in.refuse("write a mesh as 4, 2x4 or dp=2,tp=4");
  return axes;
}

std::string to_string(const Placement& placement) {
  const std::string letter = placement_names()[static_cast<int>(placement.kind)];
  if (placement.is_shard()) return letter + std::to_string(placement.dim);
  if (placement.kind == Placement::Kind::norm_partial) return fmt::format("N({})", placement.order);
  return placement.reduce == Reduce::sum ? letter : fmt::format("P({})", placement.reduce);
}

std::string to_string(const Layout& layout) {
  if (!layout.has_mesh()) return "plain";
  Words words;
  for (const Placement& placement : layout.placements()) words.push_back(to_string(placement));
  for (const Split& split : layout.splits()) {
    if (!std::is_sorted(split.axes.begin(), split.axes.end())) {
      int depth = 0;
      for (const int axis : split.axes) words[axis] += fmt::format("@{}", depth++);
    }
    if (!split.cuts.empty()) {
      words[split.axes.back()] += fmt::format("[{}]", fmt::join(split.cuts, ":"));
    }
  }
  return fmt::format("{}", fmt::join(words, ","));
}

Layout parse_layout(const Mesh& mesh, std::string_view text) {
  Scanner in("placements", text);
  return read_layout(mesh, in);
}

std::string to_string(const TensorSpec& spec) {
  const std::string plain = to_string(spec.dtype) + to_string(spec.shape);
  return spec.layout.has_mesh() ? plain + ':' + to_string(spec.layout) : plain;
}

Spec parse_spec(const Mesh& mesh, std::string_view text) {
  Scanner in("tensor", text);
  const auto dtype = static_cast<DType>(in.one_of("dtype", dtype_names()));
  in.expect("[");
  const Shape shape = read_sizes(in, ",", kMaxRank, "dimensions");
  if (in.at_end()) return make_spec(shape, dtype, Layout::replicated(mesh));
  in.expect(":");
  return make_spec(shape, dtype, read_layout(mesh, in));
}

}  // namespace tessera
