#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "src/compile/ending.h"
#include "src/compile/grouping.h"
#include "src/compile/pass.h"
#include "src/ops/formula.h"

namespace tessera::compiler {

// A group as programs: one for its results, and one for each question that backward passes ask. It
// is put together from the programs of its ops and of their derivatives, so it computes what they
// do.
class Fusion {
 public:
  // One pass, and how gradients follow from it. Its sources are the group's inputs, then the
  // gradients of the group's outputs, and then its slope, or the result and the statistics of its
  // ending.
  struct Gradient {
    struct Part {
      int target;
      // An output of the pass, which is still to be summed where the target was broadcast, or
      int output = -1;
      // the output of the group whose gradient is handed on as it is.
      int seed = -1;
    };

    // Null if nothing is computed.
    std::shared_ptr<const Pass> pass;
    // A target's gradient is the sum of its parts.
    std::vector<Part> parts;
  };

  struct Question {
    // The outputs that have been given a gradient.
    std::uint64_t seeds = 0;
    // The inputs whose gradients need memory of their own, which is cheaper to fill in the pass.
    std::uint64_t owners = 0;
    // The seeded outputs whose given gradient is the whole one, with nothing to add from later ops.
    std::uint64_t replaced = 0;
    // The output whose whole gradient is wanted, as target 0; or -1 for those of the inputs.
    int probe = -1;
  };

  Fusion(const Graph& graph, const Group& group);

  // Where the gradient is costly and is its seed times one slope, the forward pass makes that slope
  // as a last result, and nothing else is saved. It is for a group of pointwise ops whose input
  // `value` would be stored for the gradient alone, so that it takes no more memory.
  void save_slope_in_place_of(int value);
  bool saves_slope() const { return by_slope_.has_value(); }

  // The scalars of its pass are the group's, then the divisor of the group's reduction.
  const Gradient& gradient(const Question& question) const;

  // `fused(add, gelu)`, which lasts as long as the process.
  std::string_view name;
  Tensor domain;
  // Values of the graph.
  std::vector<int> inputs;
  std::vector<int> outputs;
  // The recorded calls whose numbers, one after another, are the scalars.
  std::vector<int> calls;
  // Its sources are the inputs.
  std::shared_ptr<const Pass> forward;
  // For each input: whether gradients read it.
  std::vector<bool> is_saved;
  // The outputs that have a gradient.
  std::uint64_t differentiable = 0;
  std::optional<Ending> ending;
  // A pass for each of the ending's statistics, if it has a gradient. Sources are as for that.
  std::vector<std::shared_ptr<const Pass>> statistics;

 private:
  // What the group knows at one element: an input's, or an op's result.
  struct Term {
    Access access;
    Spec spec;
    int input = -1;

    std::shared_ptr<const expr::Program> program = {};
    // Terms; -1 for an operand that lends only its layout.
    ValueIds operands = {};
    int first_scalar = 0;
    Derivative derivative = {};
    // False for 16-bit floats that stay in f32.
    bool is_rounded = true;
  };
  struct Store {
    int output;
    Dims start;
    int term;
    bool takes_gradient;
  };
  class Collector;
  class Differentiation;

  std::vector<expr::Expr> evaluate_terms(PassBuilder& builder) const;
  expr::Expr load_result(PassBuilder& builder) const;
  expr::Exprs load_statistics(PassBuilder& builder) const;
  void build_forward();
  void build_statistics();
  void find_saved();

  std::vector<Term> terms_;
  std::vector<Store> stores_;
  std::vector<Spec> output_specs_;
  int scalar_count_ = 0;
  std::optional<Gradient> by_slope_;

  mutable std::mutex mutex_;
  mutable std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint64_t, int>, Gradient>
      gradients_;
};

}  // namespace tessera::compiler
