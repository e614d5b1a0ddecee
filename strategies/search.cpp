#include "strategies/search.h"

#include <tuple>

#include "strategies/expansion.h"

namespace tessera {
namespace {

// How many candidates survive each axis. On two axes that is nearly always all of them.
constexpr std::size_t kBeamWidth = 24;

struct Scored {
  std::vector<AxisChoice> choices;
  Candidate candidate;
};

const Mesh* common_mesh(const Rule& rule) {
  const Mesh* mesh = nullptr;
  for (const Spec& input : rule.inputs) {
    require(input->device == rule.inputs[0]->device,
            "the tensors are on different devices, {} and {}: move one with `to(device)`",
            rule.inputs[0]->device, input->device);
    if (!input->layout.has_mesh()) continue;
    const Mesh& own = input->layout.mesh();
    if (mesh == nullptr) mesh = &own;
    require(own == *mesh,
            "the tensors are on different meshes, {} and {}{}: move one with `redistribute`", *mesh,
            own, own.axes() == mesh->axes() ? " over other ranks" : "");
  }
  return mesh;
}

Candidate plain_candidate(const Rule& rule) {
  Candidate candidate;
  candidate.inputs = rule.inputs;
  candidate.flops = rule.flops;
  for (const Rule::Output& output : rule.outputs) {
    candidate.outputs.push_back(make_spec(output.shape, output.dtype, {}, rule.inputs[0]->device));
  }
  return candidate;
}

class Search {
 public:
  Search(const Rule& rule, const Mesh& mesh, Breadth breadth)
      : rule_(rule), mesh_(mesh), is_exhaustive_(breadth == Breadth::exhaustive) {
    for (int operand = 0; operand < std::ssize(rule.inputs); ++operand) {
      const Spec& input = rule.inputs[operand];
      const bool is_like = rule.args.parameter_of(operand).type == ParameterType::like;
      if (!input->layout.has_mesh()) {
        held_.push_back(with_layout(*input, Layout::replicated(mesh)));
      } else {
        held_.push_back(is_like ? with_layout(*input, input->layout.resolved()) : input);
      }
    }
  }

  // Starts from what moves least on each axis alone, then tries every option of one axis after
  // another.
  std::vector<Candidate> run() {
    std::vector<AxisChoice> start(mesh_.ndim());
    try_choices(start);
    for (int axis = 0; axis < mesh_.ndim(); ++axis) start[axis] = natural_choice(axis);
    try_choices(start);
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      const std::vector<AxisChoice> options = options_of(axis);
      const std::size_t known = beam_.size();
      for (std::size_t i = 0; i < known; ++i) {
        std::vector<AxisChoice> choices = beam_[i].choices;
        for (const AxisChoice& option : options) {
          choices[axis] = option;
          try_choices(choices);
        }
      }
      std::stable_sort(beam_.begin(), beam_.end(), is_better);
      if (!is_exhaustive_ && beam_.size() > kBeamWidth) beam_.resize(kBeamWidth);
    }
    std::vector<Candidate> candidates;
    candidates.reserve(beam_.size());
    for (Scored& scored : beam_) candidates.push_back(std::move(scored.candidate));
    return candidates;
  }

 private:
  static bool is_better(const Scored& a, const Scored& b) {
    const auto rank = [](const Candidate& c) {
      return std::tuple(c.communicates(), c.seconds(), c.new_pending, c.changes);
    };
    return rank(a.candidate) < rank(b.candidate);
  }

  void try_choices(const std::vector<AxisChoice>& choices) {
    if (std::any_of(beam_.begin(), beam_.end(),
                    [&](const Scored& s) { return s.choices == choices; }))
      return;
    if (auto candidate = expand(rule_, mesh_, held_, choices))
      beam_.push_back({choices, std::move(*candidate)});
  }

  const Placement& placement(int operand, int axis) const {
    return held_[operand]->layout.placements()[axis];
  }

  // A replica joins a pending sum for free, but that must not make more pending than there was.
  bool suits(const Rule::Passage& passage, int axis) const {
    std::int64_t pending = 0;
    std::int64_t joining = 0;
    std::size_t pending_count = 0;
    bool needs_move = false;
    for (const int operand : passage.operands) {
      const bool is_pending = placement(operand, axis) == passage.pending;
      (is_pending ? pending : joining) += held_[operand]->numel();
      pending_count += is_pending ? 1 : 0;
      needs_move |= !is_pending && !placement(operand, axis).is_replicate();
    }
    if (passage.pending != Partial()) return pending_count == passage.operands.size();
    if (is_exhaustive_) return true;
    const bool grows = joining > pending || rule_.outputs[0].shape.numel() > pending + joining;
    return pending_count > 0 && !needs_move && (!grows || rule_.args.schema().is_view());
  }

  std::vector<AxisChoice> options_of(int axis) const {
    bool may_split = is_exhaustive_;
    for (int operand = 0; operand < std::ssize(held_); ++operand)
      may_split |= placement(operand, axis).is_shard();
    std::vector<AxisChoice> options(1);
    for (const Factor& factor : rule_.all_factors) {
      if (may_split) options.push_back({.factor = &factor});
    }
    for (const Rule::Passage& passage : rule_.passages) {
      if (suits(passage, axis)) options.push_back({.passage = &passage});
    }
    return options;
  }

  // The option that leaves most elements where they are.
  AxisChoice natural_choice(int axis) const {
    AxisChoice best;
    std::int64_t most_kept = 0;
    for (const AxisChoice& option : options_of(axis)) {
      if (option.passage != nullptr && most_kept == 0) return option;
      if (option.factor == nullptr) continue;
      std::int64_t kept = 0;
      for (const Factor::Member& member : option.factor->inputs) {
        if (placement(member.tensor, axis) == Shard(member.dim))
          kept += held_[member.tensor]->numel() + 1;
      }
      if (kept > most_kept) std::tie(best, most_kept) = std::pair(option, kept);
    }
    return best;
  }

  const Rule& rule_;
  const Mesh& mesh_;
  bool is_exhaustive_;
  std::vector<Spec> held_;
  std::vector<Scored> beam_;
};

}  // namespace

std::vector<Candidate> rank_candidates(const Rule& rule, Breadth breadth) {
  const Mesh* mesh = common_mesh(rule);
  if (mesh == nullptr) return {plain_candidate(rule)};
  return Search(rule, *mesh, breadth).run();
}

}  // namespace tessera
