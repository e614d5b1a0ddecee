#include <tessera/error.h>
#include <tessera/nn/parameters.h>

#include <algorithm>

#include "src/layout/spelling.h"
#include "src/nn/placer.h"

namespace tessera::nn {
namespace {

// `layout` with each piece of `dim` cut again along `axis`, in whole units and as evenly as they
// allow. The axis comes innermost, so that gathering along it gives the pieces back.
Layout split_further(const Layout& layout, const Shape& shape, int dim, int axis,
                     std::int64_t unit) {
  const std::int64_t ranks = layout.mesh().size(axis);
  if (ranks == 1) return layout;
  const std::vector<std::int64_t> coarse = layout.cuts(shape, dim);
  std::vector<std::int64_t> cuts = {0};
  for (std::size_t piece = 0; piece + 1 < coarse.size(); ++piece) {
    const std::int64_t units = (coarse[piece + 1] - coarse[piece]) / unit;
    for (std::int64_t rank = 1; rank < ranks; ++rank) {
      cuts.push_back(coarse[piece] + (units * rank + ranks - 1) / ranks * unit);
    }
    cuts.push_back(coarse[piece + 1]);
  }
  const Split* before = layout.split_of(dim);
  std::vector<int> order = before != nullptr ? before->axes : std::vector<int>();
  order.push_back(axis);
  return layout.with(axis, Shard(dim)).with_order(dim, order).with_cuts(dim, cuts).fitted(shape);
}

// The first dimension that has a row for every rank, since its pieces are the longest runs of
// memory, or else the longest.
int dim_to_spread(const Layout& layout, const Shape& shape, int ranks) {
  int longest = 0;
  std::int64_t most_rows = 0;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    const std::int64_t rows = layout.cuts(shape, dim)[1];
    if (rows >= ranks) return dim;
    if (rows > most_rows) std::tie(longest, most_rows) = std::pair(dim, rows);
  }
  return longest;
}

}  // namespace

int Parallel::find_axis(std::string_view name) const {
  if (!mesh_) fail("a parallel style along '{}' needs a mesh: write `Parallel(mesh)`", name);
  return mesh_->axis(name);
}

Parallel& Parallel::data(std::string_view axis) {
  data_axes_.push_back(find_axis(axis));
  return *this;
}

Parallel& Parallel::fully_sharded(std::string_view axis, std::string pattern,
                                  const FullyShardedOptions& options) {
  rules_.push_back(
      {Style::fully_sharded, find_axis(axis), std::move(pattern), 0, options.keep_gathered});
  return data(axis);
}

Parallel& Parallel::tensor(std::string_view axis, std::string pattern, int dim) {
  require(dim >= 0, "the style for '{}' needs a dimension from 0, but got {}", pattern, dim);
  rules_.push_back({Style::tensor, find_axis(axis), std::move(pattern), dim});
  return *this;
}

Parallel& Parallel::sequence(std::string_view axis, std::string pattern) {
  rules_.push_back({Style::sequence, find_axis(axis), std::move(pattern)});
  return *this;
}

Parallel& Parallel::compute_in(DType dtype) {
  require(is_floating(dtype), "a model computes in a floating dtype, but got {}", dtype);
  compute_dtype_ = dtype;
  return *this;
}

Layout Parallel::batch_layout() const {
  if (!mesh_) return {};
  Layout layout = Layout::replicated(*mesh_);
  for (const int axis : data_axes_) {
    if (mesh_->size(axis) > 1) layout = layout.with(axis, Shard(0));
  }
  return layout;
}

Placer::Placer(Parallel parallel)
    : parallel_(std::move(parallel)), has_matched_(parallel_.rules_.size()) {}

Layout Placer::replicated() const {
  return parallel_.mesh_ ? Layout::replicated(*parallel_.mesh_) : Layout();
}

Placing Placer::place(const std::string& name, const Shape& shape, const Dims& parts) {
  Placing placing = {replicated(), replicated()};
  Layout& layout = placing.stored;
  const auto each_rule = [&](Parallel::Style style, const auto& apply) {
    for (std::size_t i = 0; i < parallel_.rules_.size(); ++i) {
      const Parallel::Rule& rule = parallel_.rules_[i];
      if (rule.style != style || rule.dim >= shape.rank() || !matches(rule.pattern, name)) continue;
      has_matched_[i] = true;
      apply(rule, layout.placements()[rule.axis]);
    }
  };

  each_rule(Parallel::Style::tensor, [&](const Parallel::Rule& rule, Placement before) {
    require(before.is_replicate() || before == Shard(rule.dim),
            "two styles split parameter '{}' along axis '{}', by dimensions {} and {}", name,
            layout.mesh().axes()[rule.axis].name, before.dim, rule.dim);
    const std::int64_t count = rule.dim < parts.rank() ? parts[rule.dim] : 0;
    if (!before.is_replicate() || count == 1) return;
    layout = split_further(layout, shape, rule.dim, rule.axis,
                           count == 0 ? 1 : std::max<std::int64_t>(shape[rule.dim] / count, 1));
  });
  placing.used = layout;
  each_rule(Parallel::Style::fully_sharded, [&](const Parallel::Rule& rule, Placement before) {
    placing.keep_gathered |= rule.keep_gathered;
    if (!before.is_replicate()) return;
    const int dim = dim_to_spread(layout, shape, layout.mesh().size(rule.axis));
    layout = split_further(layout, shape, dim, rule.axis, 1);
  });
  return placing;
}

std::optional<int> Placer::sequence_axis(const std::string& module) {
  std::optional<int> axis;
  for (std::size_t i = 0; i < parallel_.rules_.size(); ++i) {
    const Parallel::Rule& rule = parallel_.rules_[i];
    if (rule.style != Parallel::Style::sequence || !matches(rule.pattern, module)) continue;
    require(!axis || axis == rule.axis, "two axes split the sequence of module '{}'", module);
    has_matched_[i] = true;
    axis = rule.axis;
  }
  return axis && parallel_.mesh_->size(*axis) > 1 ? axis : std::nullopt;
}

void Placer::check_patterns(const std::vector<std::string>& names) const {
  const auto unmatched = std::find(has_matched_.begin(), has_matched_.end(), false);
  if (unmatched == has_matched_.end()) return;
  const Parallel::Rule& rule = parallel_.rules_[unmatched - has_matched_.begin()];
  const std::string wanted = rule.style == Parallel::Style::sequence
                                 ? "Linear, Embedding or norm"
                                 : fmt::format("parameter that has a dimension {}", rule.dim);
  fail("the pattern '{}' of a parallel style matches no {}; {}", rule.pattern, wanted,
       suggest(rule.pattern, names));
}

}  // namespace tessera::nn
