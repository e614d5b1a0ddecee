#include "src/expr/derivative.h"

#include <tessera/error.h>

#include <numbers>
#include <optional>

namespace tessera::expr {
namespace {

// What `y = f(x)` sends back to `x` of the gradient `g`.
std::optional<Expr> unary_term(Prim prim, Expr x, Expr y, Expr g) {
  constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
  switch (prim) {
    case Prim::cast:
      return cast(g, x.type());
    case Prim::neg:
      return -g;
    case Prim::abs:
      return where(x > 0, g, where(x < 0, -g, 0));
    case Prim::sqrt:
      return g / (y + y);
    case Prim::exp:
      return g * y;
    case Prim::expm1:
      return g * exp(x);
    case Prim::log:
      return g / x;
    case Prim::log2:
      return g / (x * std::numbers::ln2);
    case Prim::log10:
      return g / (x * std::numbers::ln10);
    case Prim::log1p:
      return g / (x + 1);
    case Prim::sin:
      return g * cos(x);
    case Prim::cos:
      return -g * sin(x);
    case Prim::tan:
      return g * (y * y + 1);
    case Prim::asin:
      return g / sqrt((1 - x) * (1 + x));
    case Prim::acos:
      return -g / sqrt((1 - x) * (1 + x));
    case Prim::atan:
      return g / (x * x + 1);
    case Prim::sinh:
      return g * cosh(x);
    case Prim::cosh:
      return g * sinh(x);
    case Prim::tanh:
      return g * (1 - y * y);
    case Prim::sigmoid:
      return g * y * (1 - y);
    case Prim::erf:
      return g * exp(-x * x) * kErfSlope;
    case Prim::erfc:
      return g * exp(-x * x) * -kErfSlope;
    case Prim::lgamma:
      return g * digamma(x);
    case Prim::gelu_tanh:
      return g * apply(Prim::gelu_tanh_slope, {x});
    case Prim::gelu_erf:
      return g * apply(Prim::gelu_erf_slope, {x});
    case Prim::floor:
    case Prim::ceil:
    case Prim::trunc:
    case Prim::round:
      return std::nullopt;
    default:
      fail("this function has no derivative");
  }
}

// An exponent of 0 gives a constant, also where the formula or its derivatives have 0 * inf.
// Elsewhere the formula stays, since it has a slope along the exponent.
Expr base_term(Expr base, Expr exponent, Expr g) {
  const Expr at_pole = (exponent == 0) & (base == 0);
  const Expr term = g * exponent * pow(where(at_pole, 1, base), exponent - 1);
  return where(at_pole | ((exponent == 0) & isnan(term)), 0, term);
}

// What `y = f(a, b)` sends back to `a`, or to `b`.
Expr binary_term(Prim prim, bool to_a, Expr a, Expr b, Expr y, Expr g) {
  const Expr own = to_a ? a : b;
  const Expr other = to_a ? b : a;
  switch (prim) {
    case Prim::add:
      return g;
    case Prim::sub:
      return to_a ? g : -g;
    case Prim::mul:
      return g * other;
    case Prim::div:
      return to_a ? g / b : -g * (y / b);
    case Prim::fmod:
      return to_a ? g : g * round((y - a) / b);
    case Prim::pow:
      return to_a ? base_term(a, b, g) : where((a == 0) & (b >= 0), 0, g * y * log(a));
    case Prim::max:
      return where(a == b, g * 0.5, where(own < other, 0, g));
    case Prim::min:
      return where(a == b, g * 0.5, where(own > other, 0, g));
    case Prim::atan2:
      return g * (to_a ? b : -a) / (a * a + b * b);
    default:
      fail("this function has no derivative");
  }
}

std::optional<Expr> term(Graph& graph, int id, int position, Expr g) {
  const Node node = graph.node(id);
  const Expr first(graph, node.args[0]);
  if (node.prim == Prim::select) return position == 1 ? where(first, g, 0) : where(first, 0, g);
  if (node.args[1] < 0) return unary_term(node.prim, first, {graph, id}, g);
  return binary_term(node.prim, position == 0, first, {graph, node.args[1]}, {graph, id}, g);
}

}  // namespace

Exprs differentiate(Graph& graph, Expr result, Expr gradient, const Exprs& inputs) {
  int last = result.id();
  for (const Expr& input : inputs) last = std::max(last, input.id());
  std::vector<bool> varies(last + 1);
  for (const Expr& input : inputs) varies[input.id()] = true;
  for (int id = 0; id <= last; ++id) {
    for (const int arg : graph.node(id).args) {
      if (arg >= 0 && varies[arg] && is_floating(graph.node(id).type)) varies[id] = true;
    }
  }
  std::vector<std::optional<Expr>> totals(last + 1);
  totals[result.id()] = gradient;
  for (int id = result.id(); id >= 0; --id) {
    for (int position = 0; totals[id] && varies[id] && position < 3; ++position) {
      const int arg = graph.node(id).args[position];
      if (arg < 0 || !varies[arg]) continue;
      if (const std::optional<Expr> part = term(graph, id, position, *totals[id])) {
        totals[arg] = totals[arg] ? *totals[arg] + *part : *part;
      }
    }
  }
  Exprs gradients;
  for (const Expr& input : inputs) gradients.push_back(totals[input.id()].value_or(0));
  return gradients;
}

}  // namespace tessera::expr
