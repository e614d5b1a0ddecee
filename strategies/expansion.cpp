#include "strategies/expansion.h"

namespace tessera {
namespace {

using Cuts = std::vector<std::int64_t>;

// A factor that some axes split.
struct SplitFactor {
  const Factor* factor;
  std::vector<int> axes;  // Outermost first.
  Cuts cuts = {};
};

std::int64_t longest_piece(const Cuts& cuts) {
  std::int64_t longest = 0;
  for (std::size_t i = 1; i < cuts.size(); ++i) longest = std::max(longest, cuts[i] - cuts[i - 1]);
  return longest;
}

// The share of the rank that holds most.
double share_of(const Cuts& cuts) {
  return double(longest_piece(cuts)) / double(std::max<std::int64_t>(cuts.back(), 1));
}

Cuts default_cuts(const Mesh& mesh, const std::vector<int>& axes, std::int64_t size) {
  std::vector<Placement> placements(mesh.ndim());
  for (const int axis : axes) placements[axis] = Shard(0);
  return Layout(mesh, std::move(placements)).with_order(0, axes).cuts({size}, 0);
}

// Takes the order and the cuts from the largest input that these axes split already, so that it
// need not move. Inputs that are pieces of the factor, as in `cat`, add their cuts up instead.
void choose_cuts(SplitFactor& split, const Mesh& mesh, const std::vector<Spec>& held) {
  const Factor& factor = *split.factor;
  const auto split_alike = [&](const Factor::Member& member) -> const Split* {
    const Split* now = held[member.tensor]->layout.split_of(member.dim);
    const bool is_alike =
        now != nullptr && std::is_permutation(now->axes.begin(), now->axes.end(),
                                              split.axes.begin(), split.axes.end());
    return is_alike ? now : nullptr;
  };
  const auto spans_factor = [&](const Factor::Member& member) {
    return member.mapping.offset == 0 && member.mapping.step == 1 &&
           held[member.tensor]->shape[member.dim] == factor.size * member.mapping.scale;
  };
  const Factor::Member* model = nullptr;
  for (const Factor::Member& member : factor.inputs) {
    if (split_alike(member) == nullptr) continue;
    if (model == nullptr || std::pair(spans_factor(member), held[member.tensor]->numel()) >
                                std::pair(spans_factor(*model), held[model->tensor]->numel())) {
      model = &member;
    }
  }
  if (model != nullptr) split.axes = split_alike(*model)->axes;
  if (model != nullptr && spans_factor(*model)) {
    const TensorSpec& input = *held[model->tensor];
    const std::int64_t scale = std::max<std::int64_t>(model->mapping.scale, 1);
    split.cuts = input.layout.cuts(input.shape, model->dim);
    for (std::int64_t& cut : split.cuts) cut = (cut + scale / 2) / scale;
    split.cuts.back() = factor.size;
    return;
  }
  split.cuts = default_cuts(mesh, split.axes, factor.size);
  if (model == nullptr) return;
  Cuts sums(split.cuts.size());
  for (const Factor::Member& member : factor.inputs) {
    const TensorSpec& input = *held[member.tensor];
    const Cuts own = split_alike(member) != nullptr
                         ? input.layout.cuts(input.shape, member.dim)
                         : default_cuts(mesh, split.axes, input.shape[member.dim]);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += own[i];
  }
  if (sums.back() == factor.size) split.cuts = std::move(sums);
}

// One dimension of a tensor as its factor cuts it.
struct SplitDim {
  int dim;
  Mapping mapping;
  std::vector<int> axes;
  Cuts cuts;

  std::int64_t positions() const { return cuts.back(); }
  std::int64_t reach() const { return positions() * mapping.scale; }

  // Whether `inner` cuts within one position of this, and no rank holds more than one.
  bool encloses(const SplitDim& inner) const {
    return mapping.scale == inner.reach() && longest_piece(cuts) <= 1;
  }

  SplitDim around(const SplitDim& inner) const {
    SplitDim both = {dim, inner.mapping, axes, {0}};
    both.axes.insert(both.axes.end(), inner.axes.begin(), inner.axes.end());
    for (std::size_t piece = 1; piece < cuts.size(); ++piece) {
      const std::int64_t start = both.cuts.back();
      const bool is_held = cuts[piece] > cuts[piece - 1];
      for (std::size_t i = 1; i < inner.cuts.size(); ++i)
        both.cuts.push_back(start + (is_held ? inner.cuts[i] : 0));
    }
    return both;
  }
};

// One tensor's layout while the axes are filled in.
class Draft {
 public:
  // A view's factors may share a dimension, one inside the other.
  Draft(const Mesh& mesh, bool may_nest) : placements_(mesh.ndim()), may_nest_(may_nest) {}

  void shard(const SplitFactor& split, const Factor::Member& member) {
    for (const int axis : split.axes) placements_[axis] = Shard(member.dim);
    SplitDim added = {member.dim, member.mapping, split.axes, split.cuts};
    const auto other = std::find_if(sharded_.begin(), sharded_.end(),
                                    [&](const SplitDim& each) { return each.dim == member.dim; });
    if (other == sharded_.end()) {
      sharded_.push_back(std::move(added));
    } else if (may_nest_ && other->encloses(added)) {
      *other = other->around(added);
    } else if (may_nest_ && added.encloses(*other)) {
      *other = added.around(*other);
    } else {
      has_clash_ = true;
    }
  }

  // Has no effect on an axis that shards it.
  void leave_pending(int axis, const Placement& pending) {
    if (placements_[axis].is_shard()) return;
    for (const Placement& other : placements_) has_clash_ |= other.is_pending() && other != pending;
    placements_[axis] = pending;
  }

  // An inner factor cannot cut a dimension without its outer one.
  bool fits(const Shape& shape) const {
    const auto falls_short = [&](const SplitDim& split) {
      return split.reach() < shape[split.dim];
    };
    return !has_clash_ &&
           !(may_nest_ && std::any_of(sharded_.begin(), sharded_.end(), falls_short));
  }

  const Placement& placement(int axis) const { return placements_[axis]; }

  // The share of the tensor on the rank that holds most.
  double largest_share() const {
    double share = 1;
    for (const SplitDim& split : sharded_) share *= share_of(split.cuts);
    return share;
  }

  Layout finish(const Mesh& mesh, const Shape& shape) const {
    Layout layout(mesh, placements_);
    for (const SplitDim& split : sharded_) {
      const auto [scale, offset, step] = split.mapping;
      Cuts cuts = split.cuts;
      for (std::int64_t& cut : cuts) {
        const std::int64_t before = std::max<std::int64_t>(cut * scale - offset, 0);
        cut =
            std::min(step == 1 || before == 0 ? before : (before - 1) / step + 1, shape[split.dim]);
      }
      if (split.axes.size() > 1) layout = layout.with_order(split.dim, split.axes);
      layout = layout.with_cuts(split.dim, std::move(cuts));
    }
    return layout;
  }

 private:
  std::vector<Placement> placements_;
  std::vector<SplitDim> sharded_;
  bool may_nest_;
  bool has_clash_ = false;
};

class Expansion {
 public:
  Expansion(const Rule& rule, const Mesh& mesh, const std::vector<Spec>& held,
            const std::vector<AxisChoice>& choices)
      : rule_(rule),
        mesh_(mesh),
        held_(held),
        inputs_(held.size(), Draft(mesh, rule.args.schema().is_view())),
        outputs_(rule.outputs.size(), Draft(mesh, rule.args.schema().is_view())) {
    shard_factors(choices);
    for (int axis = 0; axis < mesh.ndim(); ++axis) apply_choice(axis, choices[axis]);
  }

  std::optional<Candidate> finish() {
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!inputs_[i].fits(held_[i]->shape)) return std::nullopt;
    }
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      if (!outputs_[i].fits(rule_.outputs[i].shape)) return std::nullopt;
    }
    for (int operand = 0; operand < std::ssize(held_); ++operand) finish_input(operand);
    for (int index = 0; index < std::ssize(outputs_); ++index) finish_output(index);
    for (int stage = 0; stage < kMergeStages; ++stage) price_merge(stage);
    price_new_pending();
    double flops = rule_.flops;
    for (const SplitFactor& split : splits_) flops *= share_of(split.cuts);
    candidate_.flops = flops;
    candidate_.compute_seconds = estimate_compute(mesh_.device(), flops, bytes_touched_);
    return std::move(candidate_);
  }

 private:
  SplitFactor* find_split(const Factor* factor) {
    const auto found = std::find_if(splits_.begin(), splits_.end(), [&](const SplitFactor& split) {
      return split.factor == factor;
    });
    return found == splits_.end() ? nullptr : &*found;
  }

  void shard_factors(const std::vector<AxisChoice>& choices) {
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      const Factor* factor = choices[axis].factor;
      if (factor == nullptr) continue;
      if (find_split(factor) == nullptr) splits_.push_back({factor, {}});
      find_split(factor)->axes.push_back(axis);
    }
    for (SplitFactor& split : splits_) {
      choose_cuts(split, mesh_, held_);
      for (const auto& member : split.factor->inputs) inputs_[member.tensor].shard(split, member);
      for (const auto& member : split.factor->outputs) outputs_[member.tensor].shard(split, member);
    }
  }

  void leave_pending(int axis, const Placement& pending, const std::vector<int>& operands) {
    for (const int operand : operands) inputs_[operand].leave_pending(axis, pending);
    for (Draft& output : outputs_) output.leave_pending(axis, pending);
  }

  void apply_choice(int axis, const AxisChoice& choice) {
    if (const Factor* factor = choice.factor) {
      candidate_.choices.push_back("split " + factor->name);
      if (factor->leaves) leave_pending(axis, *factor->leaves, factor->addends);
      candidate_.new_pending += factor->leaves ? 1 : 0;
      if (factor->stage && mesh_.size(axis) > 1)
        candidate_.merge_axes[*factor->stage] |= AxisSet{1} << axis;
    } else if (choice.passage != nullptr) {
      candidate_.choices.push_back("keep " + to_string(choice.passage->pending));
      leave_pending(axis, choice.passage->pending, choice.passage->operands);
    } else {
      candidate_.choices.emplace_back("replicate");
    }
  }

  // The result that stands for a `Like` operand. It is pending where the operand is a shard, if the
  // op reduces there. Where the operand is a replica the sum can wait, so it is not counted.
  Spec result_for(const TensorSpec& wanted, const TensorSpec& now) const {
    Layout layout = wanted.layout;
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      const Placement& made = outputs_[0].placement(axis);
      if (made.is_pending() && now.layout.placements()[axis].is_shard())
        layout = layout.with(axis, made);
    }
    return with_layout(wanted, layout);
  }

  void finish_input(int operand) {
    const Spec& now = held_[operand];
    Spec wanted = with_layout(*now, inputs_[operand].finish(mesh_, now->shape));
    if (same_spec(now, wanted)) wanted = now;
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      candidate_.changes +=
          now->layout.placements()[axis] != wanted->layout.placements()[axis] ? 1 : 0;
    }
    if (rule_.args.parameter_of(operand).type != ParameterType::like) {
      if (wanted != now) candidate_.moves += estimate_redistribution(*now, *wanted);
      touch(*wanted, inputs_[operand]);
    } else if (wanted != now) {
      candidate_.afterwards += estimate_redistribution(*result_for(*wanted, *now), *now);
    }
    candidate_.inputs.push_back(std::move(wanted));
    // The inputs travel together.
    candidate_.moves.collectives = std::min(candidate_.moves.collectives, 1);
  }

  void finish_output(int index) {
    const Rule::Output& output = rule_.outputs[index];
    const Layout layout = outputs_[index].finish(mesh_, output.shape);
    const TensorSpec& first = *candidate_.inputs[0];
    const bool stays_narrow = rule_.args.schema().is_view() && first.held == first.dtype;
    Spec spec = stays_narrow ? make_spec(output.shape, output.dtype, layout)
                             : make_accumulating_spec(output.shape, output.dtype, layout);
    touch(*spec, outputs_[index]);
    candidate_.outputs.push_back(std::move(spec));
  }

  void touch(const TensorSpec& spec, const Draft& draft) {
    bytes_touched_ += double(spec.numel() * size_of(spec.dtype)) * draft.largest_share();
  }

  // Moving small inputs so as to leave a large result pending only looks cheap.
  void price_new_pending() {
    const bool is_priced = candidate_.afterwards.collectives > 0;
    if (candidate_.new_pending == 0 || candidate_.moves.collectives == 0 || is_priced) return;
    for (const Spec& output : candidate_.outputs) {
      const Spec resolved = with_layout(*output, output->layout.resolved());
      candidate_.afterwards.seconds += estimate_redistribution(*output, *resolved).seconds;
    }
  }

  void price_merge(int stage) {
    if (candidate_.merge_axes[stage] == 0) return;
    std::int64_t rows = 1;
    std::int64_t bytes_per_row = 0;
    for (const Factor& factor : rule_.all_factors) {
      if (factor.stage == stage) bytes_per_row = std::max(bytes_per_row, factor.summary_bytes);
      if (factor.stage && *factor.stage <= stage) continue;
      const SplitFactor* split = find_split(&factor);
      rows *= split != nullptr ? longest_piece(split->cuts) : factor.size;
    }
    candidate_.merge_bytes[stage] = rows * bytes_per_row;
    candidate_.merges += estimate_merge(mesh_, candidate_.merge_axes[stage], rows * bytes_per_row);
  }

  const Rule& rule_;
  const Mesh& mesh_;
  const std::vector<Spec>& held_;
  std::vector<SplitFactor> splits_;
  std::vector<Draft> inputs_;
  std::vector<Draft> outputs_;
  Candidate candidate_;
  double bytes_touched_ = 0;
};

}  // namespace

std::optional<Candidate> expand(const Rule& rule, const Mesh& mesh, const std::vector<Spec>& held,
                                const std::vector<AxisChoice>& choices) {
  return Expansion(rule, mesh, held, choices).finish();
}

}  // namespace tessera
