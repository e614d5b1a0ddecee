#include <cmath>

#include "strategies/catalog.h"

namespace tessera {
namespace {

// The dtype that all the operands share.
DType product_dtype(const Rule& rule) {
  const DType dtype = rule.inputs[0]->dtype;
  for (const Spec& input : rule.inputs) {
    require(input->dtype == dtype, "expected one dtype, got {} and {}; convert one with to()",
            dtype, input->dtype);
  }
  require(dtype != boolean, "cannot multiply bool matrices; convert them with to()");
  return dtype;
}

void declare_product(Rule& rule, const Shape& shape, std::int64_t summed) {
  rule.output(shape, product_dtype(rule));
  rule.flops = 2 * static_cast<double>(shape.numel()) * static_cast<double>(summed);
}

Shape batch_of(const Shape& shape) {
  return {shape.begin(), shape.begin() + std::max(shape.rank() - 2, 0)};
}

void matmul_rule(const Arguments& /*args*/, Rule& rule) {
  const Shape& a = rule.input("input").shape;
  const Shape& b = rule.input("other").shape;
  require(a.rank() > 0 && b.rank() > 0 && a.back() == b[std::max(b.rank() - 2, 0)],
          "expected [..., m, k] or [k] times [..., k, n] or [k], got {} and {}", a, b);
  const bool has_rows = a.rank() > 1;
  const bool has_columns = b.rank() > 1;
  Shape shape = broadcast_shapes(batch_of(a), batch_of(b));
  if (has_rows) shape.push_back(a[a.rank() - 2]);
  if (has_columns) shape.push_back(b.back());
  declare_product(rule, shape, a.back());
  if (has_rows) {
    rule.factors(has_columns ? "...mk,...kn->...mn" : "...mk,k->...m");
  } else {
    rule.factors(has_columns ? "k,...kn->...n" : "k,k->");
  }
  rule['k'].reduces();
}

void linear_rule(const Arguments& args, Rule& rule) {
  Shape shape = rule.input("input").shape;
  const Shape& weight = rule.input("weight").shape;
  require(
      shape.rank() > 0 && weight.rank() > 0 && weight.rank() <= 2 && shape.back() == weight.back(),
      "expected an input [..., in] and a weight [out, in] or [in], got {} and {}", shape, weight);
  const Shape features(weight.begin(), weight.end() - 1);
  if (args.has("bias")) {
    const Shape& bias = rule.input("bias").shape;
    require(bias == features || (bias.numel() == 1 && bias.rank() <= features.rank()),
            "expected a bias {} for the weight {}, got {}", features, weight, bias);
  }
  shape.pop_back();
  shape.append(features.begin(), features.end());
  declare_product(rule, shape, weight.back());
  rule.factors(features.empty() ? "...k,k,->..." : "...k,nk,n->...n");
  rule['k'].reduces().adds(args.operand("bias"));
}

void addmm_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& addend = rule.input("input");
  const Shape& a = rule.input("mat1").shape;
  const Shape& b = rule.input("mat2").shape;
  require(a.rank() == 2 && b.rank() == 2 && a[1] == b[0],
          "expected matrices [m, k] and [k, n], got {} and {}", a, b);
  const Shape shape = {a[0], b[1]};
  require(broadcast_shapes(addend.shape, shape) == shape,
          "an input of shape {} does not broadcast to the product's, {}", addend.shape, shape);
  for (const char* name : {"beta", "alpha"}) {
    require(is_floating(addend.dtype) || args.scalar(name).dtype() != f64,
            "{} must be an integer for {} tensors, got {}", name, addend.dtype, args.scalar(name));
  }
  declare_product(rule, shape, a[1]);

  Factor& rows = rule.factor("m", a[0]).input(1, 0).output(0, 0);
  Factor& columns = rule.factor("n", b[1]).input(2, 1).output(0, 1);
  const int rank = addend.rank();
  if (rank == 2 && addend.shape[0] == a[0]) rows.input(0, 0);
  if (rank >= 1 && addend.shape.back() == b[1]) columns.input(0, rank - 1);
  // Parts times a factor that is not finite could add up to NaN where the whole does not.
  const auto is_finite = [&](const char* name) {
    return std::isfinite(args.scalar(name).as<float>());
  };
  if (is_finite("beta") && is_finite("alpha")) {
    rule.factor("k", a[1]).input(1, 1).input(2, 0).reduces().adds(0);
  }
}

void add_product_rule(const Arguments& /*args*/, Rule& rule) {
  declare_product(rule, rule.input("input").shape, rule.input("right").shape[0]);
  rule.factors("...n,...k,kn->...n");
  rule['k'].reduces().adds(0);
}

// Every leading dimension is summed as it lies. Flattening them first would move data wherever two
// of them are sharded.
void sum_of_outer_products_rule(const Arguments& /*args*/, Rule& rule) {
  const Shape& a = rule.input("left").shape;
  const Shape& b = rule.input("right").shape;
  const int last = a.rank() - 1;
  const Shape leading(a.begin(), a.begin() + last);
  declare_product(rule, {a[last], b[last]}, leading.numel());
  for (int dim = 0; dim < last; ++dim) {
    rule.factor("k" + std::to_string(dim), a[dim]).input(0, dim).input(1, dim).reduces();
  }
  rule.factor("m", a[last]).input(0, last).output(0, 0);
  rule.factor("n", b[last]).input(1, last).output(0, 1);
}

const bool declared = [] {
  declare("matmul(Tensor input, Tensor other) -> Tensor",
          "Batches, rows and columns split with no movement. A split of the summed dimension "
          "leaves a pending sum.",
          matmul_rule);
  declare("linear(Tensor input, Tensor weight, Tensor? bias=null) -> Tensor",
          "Leading dimensions and output features split with no movement. A split of the input "
          "features leaves a pending sum, in which the bias counts once.",
          linear_rule);
  declare("addmm(Tensor input, Tensor mat1, Tensor mat2, Scalar beta=1, Scalar alpha=1) -> Tensor",
          "Rows and columns split with no movement. A split of the summed dimension leaves a "
          "pending sum, in which `input` counts once.",
          addmm_rule);
  declare("add_product(Tensor input, Tensor left, Tensor right) -> Tensor", "", add_product_rule);
  declare("sum_of_outer_products(Tensor left, Tensor right) -> Tensor", "",
          sum_of_outer_products_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
