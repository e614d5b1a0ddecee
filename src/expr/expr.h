#pragma once

#include <tessera/small_vector.h>

#include <concepts>
#include <span>
#include <unordered_map>

#include "src/expr/program.h"

// Builds programs from ordinary C++ expressions.
namespace tessera::expr {

class Graph;

// A node of a graph, or a number that takes the type of the node that it meets.
class Expr {
 public:
  Expr() = default;
  Expr(Graph& graph, int id) : graph_(&graph), id_(id) {}
  template <class T>
  requires std::is_arithmetic_v<T> Expr(T number) : number_(number) {}

  bool is_number() const { return graph_ == nullptr; }
  Scalar number() const { return number_; }
  Graph& graph() const { return *graph_; }
  int id() const { return id_; }
  DType type() const;

 private:
  Graph* graph_ = nullptr;
  int id_ = -1;
  Scalar number_;
};

using Exprs = SmallVector<Expr, 8>;

class Graph {
 public:
  Expr load(int slot, DType stored);
  Expr scalar(int slot, DType type);
  Expr constant(Scalar value, DType type);
  Expr index(int dim);
  // An equal node that is already there is reused.
  Expr add(const Node& node);
  // Copies a program's nodes in, and returns one expression for each.
  std::vector<Expr> import(const Program& program);

  const Node& node(int id) const { return nodes_[id]; }
  std::shared_ptr<const Program> finish(const Exprs& results, std::span<const DType> stored);

 private:
  std::vector<Node> nodes_;
  std::unordered_multimap<std::uint64_t, int> by_hash_;
};

// Arguments that are nodes must have one type (but for `select`'s condition).
Expr apply(Prim prim, std::initializer_list<Expr> args);
Expr cast(Expr x, DType stored);
Expr uniform(Expr seed, Expr stream, Expr position, DType type);

inline Expr where(Expr condition, Expr a, Expr b) { return apply(Prim::select, {condition, a, b}); }
inline Expr operator-(Expr x) { return apply(Prim::neg, {x}); }
inline Expr operator!(Expr x) { return apply(Prim::eq, {x, 0}); }
inline Expr operator>(Expr a, Expr b) { return apply(Prim::lt, {b, a}); }
inline Expr operator>=(Expr a, Expr b) { return apply(Prim::le, {b, a}); }
inline Expr isnan(Expr x) { return apply(Prim::ne, {x, x}); }

#define TESSERA_UNARY_EXPR(name) \
  inline Expr name(Expr x) { return apply(Prim::name, {x}); }
#define TESSERA_BINARY_EXPR(name, prim) \
  inline Expr name(Expr a, Expr b) { return apply(Prim::prim, {a, b}); }

// clang-format off
TESSERA_BINARY_EXPR(operator+, add) TESSERA_BINARY_EXPR(operator-, sub)
TESSERA_BINARY_EXPR(operator*, mul) TESSERA_BINARY_EXPR(operator/, div)
TESSERA_BINARY_EXPR(operator==, eq) TESSERA_BINARY_EXPR(operator!=, ne)
TESSERA_BINARY_EXPR(operator<, lt) TESSERA_BINARY_EXPR(operator<=, le)
TESSERA_BINARY_EXPR(operator&, bit_and) TESSERA_BINARY_EXPR(operator|, bit_or)
TESSERA_BINARY_EXPR(operator^, bit_xor)
TESSERA_BINARY_EXPR(operator<<, shift_left) TESSERA_BINARY_EXPR(operator>>, shift_right)
TESSERA_BINARY_EXPR(fmod, fmod) TESSERA_BINARY_EXPR(pow, pow) TESSERA_BINARY_EXPR(atan2, atan2)
TESSERA_BINARY_EXPR(max, max) TESSERA_BINARY_EXPR(min, min)
TESSERA_UNARY_EXPR(abs) TESSERA_UNARY_EXPR(floor) TESSERA_UNARY_EXPR(ceil) TESSERA_UNARY_EXPR(trunc)
TESSERA_UNARY_EXPR(round) TESSERA_UNARY_EXPR(sqrt) TESSERA_UNARY_EXPR(exp) TESSERA_UNARY_EXPR(expm1)
TESSERA_UNARY_EXPR(log) TESSERA_UNARY_EXPR(log2) TESSERA_UNARY_EXPR(log10) TESSERA_UNARY_EXPR(log1p)
TESSERA_UNARY_EXPR(sin) TESSERA_UNARY_EXPR(cos) TESSERA_UNARY_EXPR(tan) TESSERA_UNARY_EXPR(asin)
TESSERA_UNARY_EXPR(acos) TESSERA_UNARY_EXPR(atan) TESSERA_UNARY_EXPR(sinh) TESSERA_UNARY_EXPR(cosh)
TESSERA_UNARY_EXPR(tanh) TESSERA_UNARY_EXPR(sigmoid) TESSERA_UNARY_EXPR(erf) TESSERA_UNARY_EXPR(erfc)
TESSERA_UNARY_EXPR(lgamma) TESSERA_UNARY_EXPR(digamma)
// clang-format on

#undef TESSERA_UNARY_EXPR
#undef TESSERA_BINARY_EXPR

}  // namespace tessera::expr
