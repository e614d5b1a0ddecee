#include "strategies/catalog.h"

namespace tessera {
namespace {

// The most that a square factor may take when it dwarfs its matrix.
constexpr double kLargestFullFactor = 4.0 * (1 << 30);

struct Matrices {
  explicit Matrices(const Rule& rule) : spec(*rule.inputs[0]), rows_dim(spec.rank() - 2) {
    require(is_floating(spec.dtype), "expected a floating tensor, got {}; convert it with to()",
            spec.dtype);
    require(spec.rank() >= 2, "expected matrices [..., m, n], got {}", spec.shape);
    m = spec.shape[rows_dim];
    n = spec.shape[rows_dim + 1];
    k = std::min(m, n);
  }

  // The batch, followed by `sizes`.
  Shape shaped(std::initializer_list<std::int64_t> sizes) const {
    Shape shape(spec.shape.begin(), spec.shape.end() - 2);
    shape.append(sizes.begin(), sizes.end());
    return shape;
  }

  void require_room_for_full(std::string_view factor, std::string_view remedy) const {
    const std::int64_t side = std::max(m, n);
    const double bytes = static_cast<double>(side) * side * size_of(accumulator_of(spec.dtype));
    require(bytes <= kLargestFullFactor || side <= 2 * k,
            "the full {} of a {} by {} matrix would take {:.1f} GiB on every rank; pass {}", factor,
            m, n, bytes / (1 << 30), remedy);
  }

  // For all inputs, and the outputs from `first_output` on.
  void split_batches(Rule& rule, int first_output = 0) const {
    for (int dim = 0; dim < rows_dim; ++dim) {
      Factor& factor = rule.factor("batch" + std::to_string(dim), spec.shape[dim]);
      for (int i = 0; i < std::ssize(rule.inputs); ++i) factor.input(i, dim);
      for (int i = first_output; i < std::ssize(rule.outputs); ++i) factor.output(i, dim);
    }
  }

  // Each rank's part comes down to one square of the shorter side. `output` is the long factor, if
  // there is one.
  void split_long_side(Rule& rule, std::optional<int> output) const {
    if (m == n) return;
    const int dim = m > n ? rows_dim : rows_dim + 1;
    Factor& factor = rule.factor(m > n ? "rows" : "columns", spec.shape[dim]).input(0, dim);
    factor.summarizes(k * k * size_of(accumulator_of(spec.dtype)));
    if (output) factor.output(*output, dim);
    // Only the work beyond that square is shared.
    rule.flops = 4 * static_cast<double>(spec.numel() - shaped({k, k}).numel()) * k;
  }

  const TensorSpec& spec;
  int rows_dim;
  std::int64_t m = 0, n = 0, k = 0;
};

// The vectors that complete a long factor would depend on the layout, so that one is never split.
void svd_rule(const Arguments& args, Rule& rule) {
  const Matrices a(rule);
  const bool is_full = args.flag("full_matrices");
  if (is_full) a.require_room_for_full(a.m > a.n ? "U" : "Vh", "full_matrices = false");
  rule.output(a.shaped({a.m, is_full ? a.m : a.k}), a.spec.dtype);
  rule.output(a.shaped({a.k}), a.spec.dtype);
  rule.output(a.shaped({is_full ? a.n : a.k, a.n}), a.spec.dtype);
  a.split_batches(rule);
  if (!is_full) a.split_long_side(rule, a.m > a.n ? 0 : 2);
}

void svdvals_rule(const Arguments& /*args*/, Rule& rule) {
  const Matrices a(rule);
  rule.output(a.shaped({a.k}), a.spec.dtype);
  a.split_batches(rule);
  a.split_long_side(rule, std::nullopt);
}

void qr_rule(const Arguments& args, Rule& rule) {
  const Matrices a(rule);
  const int mode = args.choice("mode", {"reduced", "complete", "r"});
  const bool is_full = mode == 1 && a.m > a.n;
  const bool has_q = mode != 2;
  if (is_full) a.require_room_for_full("Q", "mode = \"reduced\"");
  const std::int64_t inner = is_full ? a.m : a.k;
  rule.output(has_q ? a.shaped({a.m, inner}) : Shape{0}, a.spec.dtype);
  rule.output(a.shaped({inner, a.n}), a.spec.dtype);
  rule.output(a.shaped({a.k, a.k}), a.spec.dtype);
  a.split_batches(rule, has_q ? 0 : 1);
  if (a.m < a.n) {
    a.split_long_side(rule, 1);
  } else if (!is_full) {
    a.split_long_side(rule, has_q ? std::optional(0) : std::nullopt);
  }
}

void add_quotient_rule(const Arguments& /*args*/, Rule& rule) {
  const Matrices a(rule);
  rule.output(a.spec.shape, a.spec.dtype);
  a.split_batches(rule);
  rule.factor("rows", a.m).input(0, a.rows_dim).input(1, a.rows_dim).output(0, a.rows_dim);
  rule.factor("columns", a.n).input(0, a.rows_dim + 1).output(0, a.rows_dim + 1);
}

const bool declared = [] {
  declare("svd(Tensor A, bool full_matrices=true) -> (Tensor U, Tensor S, Tensor Vh)",
          "Batches split with no movement. Without `full_matrices`, ranks that split the longer "
          "side exchange their R factors (TSQR), and the long factor stays split.",
          svd_rule);
  declare("svdvals(Tensor A) -> Tensor",
          "Batches split with no movement. Ranks that split the longer side exchange their R "
          "factors (TSQR).",
          svdvals_rule);
  declare("qr(Tensor A, str mode=\"reduced\") -> (Tensor Q, Tensor R, Saved triangle)",
          "Batches split with no movement. Ranks that split a tall matrix's rows exchange their R "
          "factors (TSQR), and Q stays split. Those that split a wide one's columns share its "
          "leading square, and R stays split.",
          qr_rule);
  declare("add_quotient(Tensor input, Tensor dividend, Tensor upper) -> Tensor", "",
          add_quotient_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
