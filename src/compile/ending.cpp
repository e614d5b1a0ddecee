#include "src/compile/ending.h"

#include <cmath>

#include "src/expr/slopes.h"
#include "strategies/reductions.h"

namespace tessera::compiler {
namespace {

using expr::Expr;

// Up to this order the powers of any f32 fit an f64, so a norm needs no pass to find a scale.
constexpr double kMostUnscaledOrder = 6;

std::optional<Reduce> reduce_of(const Operation& operation) {
  const std::string_view name = operation.op->name();
  if (name == "sum" || name == "mean") return Reduce::sum;
  if (name == "amax" || name == "max") return Reduce::max;
  if (name == "amin" || name == "min") return Reduce::min;
  if (name == "prod") return Reduce::prod;
  if (name == "all") return Reduce::all;
  if (name == "any") return Reduce::any;
  if (name != "vector_norm") return std::nullopt;
  const double order = operation.args->real("ord");
  if (std::isinf(order)) return order > 0 ? Reduce::max : Reduce::min;
  const bool fits = order >= 0 && order <= kMostUnscaledOrder && operation.wanted[0]->dtype != f64;
  return order == 0 || order == 1 || fits ? std::optional(Reduce::sum) : std::nullopt;
}

}  // namespace

bool Ending::suits(const Operation& operation) {
  return reduce_of(operation) && !operation.args->has("dtype");
}

Ending::Ending(const Operation& operation) : dtype_(operation.wanted[0]->dtype) {
  const Arguments& args = *operation.args;
  const Shape& shape = operation.wanted[0]->shape;
  reduction = {*reduce_of(operation), listed_dims(args, "dim", shape.rank()),
               kept_shape(args, shape),
               operation.op->name() == "mean" ? double(reduced_count(args, shape)) : 1};
  if (args.has("ord")) reduction.order = args.real("ord");
  if (reduction.reduce == Reduce::max || reduction.reduce == Reduce::min) {
    kind_ = Kind::extreme;
  } else if (reduction.reduce == Reduce::prod) {
    kind_ = Kind::product;
  } else if (reduction.order) {
    kind_ = Kind::norm;
  }
}

Expr Ending::term(Expr value) const {
  // The gradient finds an extreme by comparing with the result, which is rounded.
  if (kind_ == Kind::extreme) return cast(reduction.order ? abs(value) : value, dtype_);
  if (kind_ != Kind::norm) return value;
  const double order = *reduction.order;
  if (order == 0) return cast(value != 0, f64);
  if (order == 1) return abs(value);
  const Expr wide = cast(value, f64);
  return order == 2 ? wide * wide : pow(abs(wide), order);
}

std::pair<Expr, std::optional<Reduce>> Ending::statistic(Expr value, Expr result,
                                                         const expr::Exprs& earlier) const {
  if (earlier.empty())
    return {kind_ == Kind::extreme ? reaches(term(value), result) : value == 0, std::nullopt};
  if (earlier.size() == 1) return {cast(earlier[0], i64), Reduce::sum};
  return {where(earlier[0], 1, value), Reduce::prod};
}

Expr Ending::gradient(Expr seed, Expr value, Expr result, const expr::Exprs& statistics) const {
  const DType type = value.type();
  if (kind_ == Kind::sum) return seed;
  if (kind_ == Kind::norm) {
    return *reduction.order == 0 ? value.graph().constant(0, type)
                                 : through_norm(seed, value, result, *reduction.order);
  }
  const Expr is_marked = statistics[0], count = statistics[1];
  // The product of the other values. Zeros are counted apart, since they cannot be divided out.
  if (kind_ == Kind::product) {
    const Expr others = statistics[2] / where(is_marked, 1, value);
    return where(count == cast(is_marked, i64), others, 0) * seed;
  }
  const Expr share = where(is_marked, seed / cast(count, type), 0);
  return reduction.order ? share * (cast(value > 0, type) - cast(value < 0, type)) : share;
}

}  // namespace tessera::compiler
