#pragma once

#include <span>

#include "src/dispatch/tensor_impl.h"
#include "src/expr/expr.h"

namespace tessera::compiler {

// One walk over a domain, which the op `fused` runs. A tensor's dimension has the domain's size, or
// size 1, or else the walk covers a stretch of it, and then no rank splits it.
struct Pass : Body {
  // Where one of the program's arrays lies.
  struct Window {
    int tensor;
    Dims start;  // For each dimension of the domain.

    bool operator==(const Window&) const = default;
  };
  struct Result {
    Shape shape;
    // Whether stores leave some elements out, which are then zero.
    bool has_gaps = false;
  };
  struct Reduction {
    Reduce reduce;
    std::vector<bool> is_reduced;
    // The domain, with size 1 where it is reduced.
    Shape kept;
    double divisor;
    // Of a norm, whose powers are what is combined.
    std::optional<double> order = {};
  };

  // It depends on no size, so it is shared with all passes that have an equal one.
  std::shared_ptr<const expr::Program> program;
  // The tensors that it reads, by the numbers that its builder was given.
  std::vector<int> sources;
  std::vector<Window> loads;
  std::vector<Window> stores;
  std::vector<Result> outputs;
  std::optional<Reduction> reduction;
};

// Whether a walk over `domain` covers just a stretch of a tensor's dimension, given as the
// domain's.
bool is_windowed(const Shape& shape, const Shape& domain, int dim);

// Runs a pass, without history. `domain` lends its shape, layout and strides. The results are
// stored in `out`, if that is given.
Tensors run_pass(const std::shared_ptr<const Pass>& pass, const Tensor& domain,
                 std::span<const Tensor> sources, std::span<const Scalar> scalars,
                 const Out& out = {});

class PassBuilder {
 public:
  expr::Expr load(int source, const Dims& start, DType dtype);
  expr::Expr scalar(int slot, DType type) { return graph_.scalar(slot, type); }

  // The results of `program`, with `arrays` in place of its loads, and its scalars numbered from
  // `first_scalar`.
  expr::Exprs call(const expr::Program& program, const expr::Exprs& arrays, int first_scalar);

  // Returns the output's number.
  int add_output(Pass::Result result, DType dtype);
  void store(int output, const Dims& start, expr::Expr value);
  // The one store is combined into the one output.
  void reduce(Pass::Reduction reduction) { pass_.reduction = std::move(reduction); }

  // Without the loads that no store depends on.
  std::shared_ptr<const Pass> finish();

 private:
  expr::Graph graph_;
  std::vector<Pass::Window> offered_;
  expr::Exprs stored_;
  Pass pass_;
};

}  // namespace tessera::compiler
