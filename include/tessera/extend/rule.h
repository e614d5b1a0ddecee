#pragma once

#include <tessera/extend/arguments.h>
#include <tessera/extend/spec.h>

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

/// How a dimension's positions follow its factor's: a cut at `c` in the factor is a cut at
/// `ceil((c * scale - offset) / step)`, kept within the dimension.
struct Mapping {
  std::int64_t scale = 1;   ///< Heads of several elements; groups of several heads.
  std::int64_t offset = 0;  ///< A slice; a piece of a `cat`.
  std::int64_t step = 1;

  bool operator==(const Mapping&) const = default;
};

/// An op may merge summaries twice: a loss over its classes, and then over its batch.
inline constexpr int kMergeStages = 2;

/// Dimensions that one mesh axis may split together, as `k` in `mk,kn->mn`. On that axis the other
/// inputs are replicated, and so are the other outputs unless the factor `reduces`.
struct Factor {
  struct Member {
    int tensor;
    int dim;
    Mapping mapping;
  };

  /// Adds a dimension of an operand, or of a result. An operand of -1, which stands for null, is
  /// passed over.
  Factor& input(int operand, int dim, Mapping mapping = {});
  Factor& output(int index, int dim, Mapping mapping = {});
  /// Outputs that lack the factor are left pending.
  Factor& reduces(Placement pending = Partial());
  /// This operand is added to a pending sum, so it must be one too: a bias counts once.
  Factor& adds(int operand);
  /// The kernel merges a summary across the split. A row is one position in all the factors that
  /// this stage and earlier ones do not summarise.
  Factor& summarizes(std::int64_t bytes_per_row, int merge_stage = 0);

  std::string name;
  std::int64_t size = 0;
  std::vector<Member> inputs = {};
  std::vector<Member> outputs = {};
  std::optional<Placement> leaves = {};
  std::vector<int> addends = {};
  std::optional<int> stage = {};
  std::int64_t summary_bytes = 0;
};

/// What an op makes of its arguments: the shapes of its results, and the ways to run it along one
/// mesh axis. Running replicated is always one. Dimensions that are in no factor stay whole.
class Rule {
 public:
  struct Output {
    Shape shape;
    DType dtype;
    /// The operand, of the same rank, whose order of dimensions in memory it takes; -1 for
    /// row-major.
    int ordered_like = -1;
  };
  struct Passage {
    Placement pending;
    std::vector<int> operands;
  };

  /// `args` must outlive the rule.
  Rule(const Arguments& args, std::vector<Spec> inputs) : args(args), inputs(std::move(inputs)) {}

  /// The tensor argument of that name.
  const TensorSpec& input(std::string_view name) const;

  /// Declares the next result, and returns its index.
  int output(Shape shape, DType dtype, int ordered_like = -1);

  /// Declares a factor that has no dimensions yet.
  Factor& factor(std::string name, std::int64_t size);
  /// Declares factors by letters, as in `...mk,...kn->...mn`: one term for each tensor parameter in
  /// the schema's order, and one for each result. Null arguments' terms are passed over. `_` is a
  /// dimension that stays whole, and `...` stands for leading ones that broadcast. Sizes must have
  /// been checked.
  void factors(std::string_view pattern);
  /// A factor that `factors` declared.
  Factor& operator[](char letter);
  /// A factor for each dimension of the first result, shared with every tensor that broadcasts to
  /// it.
  void broadcast_factors();

  /// If these operands are all pending in this way, the results are. The others are replicated.
  void passes(Placement pending, std::vector<int> operands);
  /// The op only moves elements, so any reduction that is pending in `operands` passes.
  void passes_any(const std::vector<int>& operands);

  /// Throws if the results do not fit the schema, or a factor names what does not exist.
  void check() const;

  const Arguments& args;
  std::vector<Spec> inputs;
  std::vector<Output> outputs;
  std::deque<Factor> all_factors;
  std::vector<Passage> passages;
  /// The arithmetic of the whole op, where it outweighs reading and writing the tensors.
  double flops = 0;
};

/// Checks the arguments, declares the results and says how the op may be split. Its errors need
/// not name the op. It may depend on a `Scalar`'s kind, and on its value only where that is not
/// ordinary.
using RuleFunction = std::function<void(const Arguments& args, Rule& rule)>;

/// Which of `rank` dimensions the argument `name` lists; all if it is null. Refuses repeats.
std::vector<bool> listed_dims(const Arguments& args, std::string_view name, int rank);

/// Throws unless the argument `name` is a floating tensor.
void require_floating(const Rule& rule, std::string_view name);

}  // namespace tessera
