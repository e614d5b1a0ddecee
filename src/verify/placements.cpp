#include "src/verify/placements.h"

#include <algorithm>
#include <cmath>

#include "collectives/combiner.h"
#include "src/array/elementwise.h"
#include "src/dispatch/tensor_impl.h"
#include "strategies/catalog.h"

namespace tessera::verify {
namespace {

// The two ways in which a tensor is tried pending. Few ops pass the second, so it shows those that
// pass what they should not.
Placement pending_for(DType dtype, bool is_sum) {
  if (dtype == boolean) return Partial(is_sum ? Reduce::any : Reduce::all);
  return Partial(is_sum ? Reduce::sum : Reduce::max);
}

// Equal seeds cut dimensions of equal size alike.
Layout with_lopsided_cuts(const Layout& layout, const Shape& shape, int dim, std::uint64_t seed) {
  constexpr int kAttempts = 16;
  const std::vector<std::int64_t> even = layout.cuts(shape, dim);
  std::vector<std::int64_t> cuts = even;
  Dice dice(mix(seed, shape[dim]));
  for (int attempt = 0; attempt < kAttempts && cuts == even; ++attempt) {
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i) cuts[i] = dice.below(shape[dim] + 1);
    std::sort(cuts.begin(), cuts.end());
  }
  return layout.with_cuts(dim, cuts).fitted(shape);
}

Layout with_reversed_order(const Layout& layout, int dim) {
  const std::vector<int>& axes = layout.split_of(dim)->axes;
  return layout.with_order(dim, {axes.rbegin(), axes.rend()});
}

// Layouts with one placement on all axes. The last dimension comes first, so that the lists of
// tensors that broadcast together line up.
Layouts uniform_layouts(const Mesh& mesh, const Values& tensor, std::uint64_t seed) {
  const auto everywhere = [&](Placement placement) {
    return Layout(mesh, std::vector(mesh.ndim(), placement));
  };
  Layouts layouts = {everywhere(pending_for(tensor.dtype, true)),
                     everywhere(pending_for(tensor.dtype, false))};
  for (int dim = tensor.shape.rank() - 1; dim >= 0; --dim) {
    const Layout even = everywhere(Shard(dim));
    layouts.push_back(even);
    layouts.push_back(with_lopsided_cuts(with_reversed_order(even, dim), tensor.shape, dim, seed));
  }
  return layouts;
}

// Term `index` of `count` that add up to `value` exactly, in any order and in any floating dtype
// that holds `value`. Each takes the leading bit of what is left; the first may take twice that,
// which gives the others the opposite sign.
double real_term(double value, int index, int count, bool may_overshoot) {
  constexpr double kSafeToDouble = 256;
  if (!std::isfinite(value) || value == 0) return index == 0 ? value : std::copysign(0.0, value);
  for (int term = 0; term + 1 < count; ++term) {
    int exponent = 0;
    const double leading = 2 * std::frexp(std::abs(value), &exponent);
    const bool overshoots = term == 0 && may_overshoot && std::abs(value) < kSafeToDouble;
    const double head =
        std::copysign(std::ldexp(overshoots ? 2 : std::floor(leading), exponent - 1), value);
    if (term == index) return head;
    value -= head;
  }
  return value;
}

// The same for integers, without overflow.
std::int64_t integer_term(std::int64_t value, int index, int count, bool may_overshoot,
                          DType dtype) {
  constexpr std::int64_t kSafeToRaise = 100;
  const bool overshoots =
      may_overshoot && dtype != u8 && value > -kSafeToRaise && value < kSafeToRaise;
  for (int term = 0; term + 1 < count; ++term) {
    const std::int64_t head = term == 0 && overshoots ? value + 3 : value / 2;
    if (term == index) return head;
    value -= head;
  }
  return value;
}

// This rank's part of a pending reduction that gives `whole`. The roles change between elements.
Values pending_part(const Values& whole, const Layout& layout) {
  const Mesh& mesh = layout.mesh();
  int count = 1;
  int position = 0;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!layout.placements()[axis].is_pending()) continue;
    count *= mesh.size(axis);
    position = position * mesh.size(axis) + mesh.coordinate(axis);
  }
  const bool is_sum = *layout.pending() == Partial();
  const Scalar identity = comm::identity_of_pending(*layout.pending(), whole.dtype);
  Values part = whole;
  Dice dice(whole.shape.numel());
  const auto next_index = [&] { return static_cast<int>((position + dice.below(count)) % count); };
  for (double& value : part.reals) {
    const int index = next_index();
    if (is_sum) value = real_term(value, index, count, dice.below(2) == 0);
    if (!is_sum && index != 0) value = identity.as<double>();
  }
  for (std::int64_t& value : part.integers) {
    const int index = next_index();
    if (is_sum) value = integer_term(value, index, count, dice.below(2) == 0, whole.dtype);
    if (!is_sum && index != 0) value = identity.as<std::int64_t>();
  }
  return part;
}

Array widened(const Values& values) {
  return is_floating(values.dtype) ? upload(values.reals.data(), values.shape, f64, Device::cpu)
                                   : upload(values.integers.data(), values.shape, i64, Device::cpu);
}

}  // namespace

Layout random_layout(const Mesh& mesh, const Values& tensor, Dice& dice) {
  const int rank = tensor.shape.rank();
  const Placement pending = pending_for(tensor.dtype, dice.below(4) != 0);
  std::vector<Placement> placements(mesh.ndim());
  for (Placement& placement : placements) {
    const int choice = static_cast<int>(dice.below(rank + 2));
    if (choice < rank) placement = Shard(choice);
    if (choice == rank) placement = pending;
  }
  Layout layout(mesh, std::move(placements));
  for (int dim = 0; dim < rank; ++dim) {
    if (layout.split_of(dim) == nullptr) continue;
    if (dice.below(2) == 0) layout = with_reversed_order(layout, dim);
    if (dice.below(3) == 0) layout = with_lopsided_cuts(layout, tensor.shape, dim, dice.next());
  }
  return layout;
}

std::vector<Layouts> layouts_to_try(const Mesh& mesh, const std::vector<Values>& inputs,
                                    int samples, Dice& dice) {
  const Layouts replicated(inputs.size(), Layout::replicated(mesh));
  std::vector<Layouts> trials = {replicated};
  const auto add = [&](const Layouts& trial) {
    if (std::find(trials.begin(), trials.end(), trial) == trials.end()) trials.push_back(trial);
  };

  const std::uint64_t cut_seed = dice.next();
  std::vector<Layouts> together;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    const Layouts ways = uniform_layouts(mesh, inputs[input], cut_seed);
    together.resize(std::max(together.size(), ways.size()), replicated);
    for (std::size_t way = 0; way < ways.size(); ++way) {
      Layouts alone = replicated;
      alone[input] = together[way][input] = ways[way];
      add(alone);
    }
  }
  for (const Layouts& trial : together) add(trial);

  for (int sample = 0; sample < samples; ++sample) {
    Layouts trial;
    for (const Values& input : inputs) trial.push_back(random_layout(mesh, input, dice));
    add(trial);
  }
  return trials;
}

std::vector<Layouts> layouts_that_pass(const Mesh& mesh, const Arguments& arguments,
                                       const std::vector<Values>& inputs) {
  const Declaration& op = find_declaration(arguments.schema().name);
  if (!op.rule) return {};
  std::vector<Spec> specs;
  for (const Values& input : inputs) specs.push_back(make_spec(input.shape, input.dtype, {}));
  const Rule rule = op.apply(arguments, specs);
  std::vector<Layouts> trials;
  for (const Rule::Passage& passage : rule.passages) {
    // Sums are tried anyway, and only what is not negative can be a norm.
    bool is_wanted = passage.pending != Partial();
    Layouts trial(inputs.size(), Layout::replicated(mesh));
    for (const int operand : passage.operands) {
      trial[operand] = Layout(mesh, std::vector(mesh.ndim(), passage.pending));
      for (const double value : inputs[operand].reals) {
        is_wanted &= !(value < 0 && passage.pending.kind == Placement::Kind::norm_partial);
      }
    }
    if (is_wanted) trials.push_back(std::move(trial));
  }
  return trials;
}

Tensor place(const Values& whole, const Layout& layout, Device device) {
  Spec spec = make_spec(whole.shape, whole.dtype, layout, device);
  const Box box = spec->box(rank());
  const Array source = layout.pending() ? widened(pending_part(whole, layout)) : widened(whole);
  Array local = Array::ordered_like(whole.strides.empty() ? source.strides() : whole.strides,
                                    box.shape, whole.dtype, spec->device);
  copy(local, source.crop(box));
  const std::uint64_t lineage = mix_values(spec->hash, whole);
  Tensor tensor = make_tensor(std::move(spec), std::move(local), lineage);
  tensor.impl().strides = whole.strides;
  return tensor;
}

}  // namespace tessera::verify
