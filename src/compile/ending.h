#pragma once

#include "src/compile/graph.h"
#include "src/compile/pass.h"

namespace tessera::compiler {

// A reduction at the end of a group: what it combines, and how its gradient reaches each value.
class Ending {
 public:
  // Whether an op is a reduction that can end a group.
  static bool suits(const Operation& operation);

  explicit Ending(const Operation& operation);

  // What is combined for a value.
  expr::Expr term(expr::Expr value) const;

  // The gradient of a sum reads nothing. The others read the values, and may read the result and
  // statistics. The first statistic marks the values that are extreme, or zero. It has a pass of
  // its own, which computes them just as the forward pass did: a longer program may round
  // otherwise.
  bool reads_values() const { return kind_ != Kind::sum; }
  bool reads_result() const { return kind_ == Kind::extreme || kind_ == Kind::norm; }
  int statistic_count() const {
    return kind_ == Kind::product ? 3 : kind_ == Kind::extreme ? 2 : 0;
  }
  // The one after `earlier` at an element, and how it is reduced, if it is.
  std::pair<expr::Expr, std::optional<Reduce>> statistic(expr::Expr value, expr::Expr result,
                                                         const expr::Exprs& earlier) const;
  // `seed` is the result's gradient, divided if the reduction divides.
  expr::Expr gradient(expr::Expr seed, expr::Expr value, expr::Expr result,
                      const expr::Exprs& statistics) const;

  Pass::Reduction reduction;

 private:
  enum class Kind : std::uint8_t { sum, product, extreme, norm };

  Kind kind_ = Kind::sum;
  // Of the values.
  DType dtype_;
};

}  // namespace tessera::compiler
