#include "src/cli/explain/splits.h"

#include <tessera/memory.h>
#include <tessera/nn.h>

#include <algorithm>

#include "collectives/dry_run.h"
#include "collectives/observer.h"
#include "src/layout/hash.h"

namespace tessera::cli {
namespace {

// A dry run takes time by the rank and by the layer. Within these, all take about a minute.
constexpr int kMostRanks = 1 << 14, kMostLayers = 256;
constexpr std::size_t kMostSplits = 100;

// Prices a rank's work while it lives.
class Stopwatch final : public Observer {
 public:
  explicit Stopwatch(SplitCost& split) : split_(split) {}

  void on_work(double seconds) override { split_.compute_seconds += seconds; }

  void on_collective(const Collective& collective) override {
    split_.traffic += {1, collective.bytes_received, 0};
    for (const Moved& moved : collective.tensors) {
      const auto [price, is_new] = prices_.try_emplace(mix(moved.from->hash, moved.to->hash));
      if (is_new) price->second = estimate_redistribution(*moved.from, *moved.to).seconds;
      split_.traffic.seconds += price->second;
    }
    if (const Summaries& summaries = collective.summaries; summaries.mesh != nullptr) {
      split_.traffic.seconds +=
          estimate_merge(*summaries.mesh, summaries.axes, summaries.bytes_each).seconds;
    }
  }

 private:
  SplitCost& split_;
  std::map<std::uint64_t, double> prices_;
};

SplitCost dry_run_step(const Job& job, const std::vector<Axis>& axes, bool recomputes) {
  SplitCost split = {axes, recomputes};
  const std::int64_t before = memory_stats(job.device).in_use;
  const models::LanguageModel model(job.model, Mesh(axes, job.device),
                                    {.compute_dtype = job.bf16 ? std::optional(bf16) : std::nullopt,
                                     .sequence_parallel = split.splits_layers(),
                                     .recompute = recomputes,
                                     .initialize = false});
  split.state_bytes = 4 * (memory_stats(job.device).in_use - before);
  if (!job.fits(split)) return split;

  nn::AdamW optimizer(model.parameters());
  const Tensor tokens = empty({job.batch, job.length}, model.batch_layout(), {.dtype = i64});
  const auto step = [&] {
    optimizer.zero_grad();
    model.loss(tokens, tokens).backward();
    nn::clip_grad_norm_(model.parameters().tensors(), 1);
    optimizer.step();
  };
  // The second has the optimizer's moments, and gathers weights ahead.
  step();
  optimizer.zero_grad();
  reset_peak_memory(job.device);
  const Stopwatch stopwatch(split);
  step();
  split.peak_bytes = memory_stats(job.device).peak - before;
  return split;
}

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

// Of ascending sizes, the last and those that are at least twice the one before.
std::vector<int> spaced(const std::vector<int>& sizes) {
  std::vector<int> kept;
  for (const int size : sizes) {
    if (kept.empty() || size >= 2 * kept.back() || size == sizes.back()) kept.push_back(size);
  }
  return kept;
}

// `tp` comes last, so that its ranks are neighbours. More of them than heads would leave some idle.
std::vector<std::vector<Axis>> list_meshes(const Job& job, bool is_sparse) {
  const auto choose = [&](const std::vector<int>& all) { return is_sparse ? spaced(all) : all; };
  std::vector<int> tp_sizes = divisors(job.ranks);
  std::erase_if(tp_sizes, [&](int tp) {
    return is_sparse ? job.model.heads % tp != 0 : tp > job.model.heads;
  });
  std::vector<std::vector<Axis>> meshes;
  for (const int tp : choose(tp_sizes)) {
    for (const int fsdp : choose(divisors(job.ranks / tp))) {
      std::vector<Axis> axes = {{"dp", job.ranks / tp / fsdp}, {"fsdp", fsdp}, {"tp", tp}};
      std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
      meshes.push_back(axes.empty() ? std::vector<Axis>{{"dp", 1}} : axes);
    }
  }
  return meshes;
}

}  // namespace

std::size_t count_splits(const Job& job) { return list_meshes(job, false).size(); }

std::vector<SplitCost> rank_splits(const Job& job) {
  require(job.ranks <= kMostRanks && job.model.layers <= kMostLayers,
          "advise takes at most {} ranks and {} layers, but got {} and {}: ask about fewer, or try "
          "one mesh with `tessera dry-run`",
          kMostRanks, kMostLayers, job.ranks, job.model.layers);
  start_dry_run(job.ranks, 0);
  std::vector<SplitCost> splits;
  for (const std::vector<Axis>& axes : list_meshes(job, count_splits(job) > kMostSplits)) {
    const SplitCost split = dry_run_step(job, axes, false);
    const bool may_help = !job.fits(split) && split.state_bytes <= job.memory;
    splits.push_back(may_help ? dry_run_step(job, axes, true) : split);
  }
  const auto rank = [&](const SplitCost& split) {
    return std::tuple(!job.fits(split), job.fits(split) ? split.seconds() : 0,
                      split.peak_bytes == 0, std::max(split.peak_bytes, split.state_bytes));
  };
  std::stable_sort(splits.begin(), splits.end(),
                   [&](const SplitCost& a, const SplitCost& b) { return rank(a) < rank(b); });
  return splits;
}

}  // namespace tessera::cli
