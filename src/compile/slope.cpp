// A group that makes the slope of its output as it goes, so that its gradient is one
// multiplication.
#include "src/compile/fusion.h"

namespace tessera::compiler {
namespace {

using expr::Expr;
using expr::Exprs;
using expr::Prim;

int source_of(const Pass& pass, const expr::Node& load) {
  return pass.sources[pass.loads[load.slot].tensor];
}

// Whether a gradient is its seed times something that is costly to compute again. One that selects
// is not: it gives 0 for a seed of NaN.
bool is_costly_scaling(const Pass& gradient, int seed) {
  std::vector<bool> has_seed;
  bool is_costly = false;
  for (const expr::Node& node : gradient.program->nodes()) {
    const bool follows = std::any_of(node.args.begin(), node.args.end(),
                                     [&](int arg) { return arg >= 0 && has_seed[arg]; });
    const bool scales = node.prim == Prim::mul || node.prim == Prim::div ||
                        node.prim == Prim::neg || node.prim == Prim::add ||
                        node.prim == Prim::sub || node.prim == Prim::cast;
    if (follows && !scales) return false;
    has_seed.push_back(follows || (node.prim == Prim::load && source_of(gradient, node) == seed));
    is_costly |= node.prim > Prim::sqrt || node.prim == Prim::pow || node.prim == Prim::uniform;
  }
  return is_costly;
}

// The results of a pass, with 1 in place of one source.
Exprs repeat(PassBuilder& builder, const Pass& pass, int unit_source) {
  Exprs arrays(pass.loads.size());
  for (const expr::Node& node : pass.program->nodes()) {
    if (node.prim != Prim::load) continue;
    const int source = source_of(pass, node);
    const Expr loaded = builder.load(source, pass.loads[node.slot].start, node.stored);
    arrays[node.slot] = source == unit_source ? loaded.graph().constant(1, node.type) : loaded;
  }
  return builder.call(*pass.program, arrays, 0);
}

}  // namespace

void Fusion::save_slope_in_place_of(int value) {
  const auto input = std::find(inputs.begin(), inputs.end(), value) - inputs.begin();
  if (!is_saved[input] || !std::has_single_bit(differentiable)) return;
  Gradient scaling = gradient({.seeds = differentiable});
  const int output = std::countr_zero(differentiable);
  const int seed = static_cast<int>(inputs.size()) + output;
  // A slope may pass the range of f16 where the gradient does not.
  if (!scaling.pass || scaling.pass->stores.size() != 1 || scaling.pass->results[0] == f16 ||
      !is_costly_scaling(*scaling.pass, seed))
    return;
  const DType dtype = scaling.pass->results[0];
  const Dims origin(domain.shape().size());

  PassBuilder both;
  const Exprs values = repeat(both, *forward, -1);
  for (const Spec& spec : output_specs_) both.add_output({spec->shape}, spec->dtype);
  for (std::size_t i = 0; i < values.size(); ++i)
    both.store(forward->stores[i].tensor, origin, values[i]);
  both.store(both.add_output({domain.shape()}, dtype), origin,
             repeat(both, *scaling.pass, seed)[0]);
  forward = both.finish();

  PassBuilder product;
  const Expr slope = product.load(static_cast<int>(inputs.size() + outputs.size()), origin, dtype);
  const Expr given = product.load(seed, origin, output_specs_[output]->dtype);
  product.store(product.add_output({domain.shape()}, dtype), origin,
                cast(given, slope.type()) * slope);
  scaling.pass = product.finish();
  by_slope_ = std::move(scaling);
  is_saved.assign(inputs.size(), false);
}

}  // namespace tessera::compiler
