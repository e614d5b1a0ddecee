#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/matmul.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

#include "src/array/elementwise.h"
#include "src/dispatch/tensor_impl.h"
#include "src/ops/epilogue.h"
#include "src/ops/products.h"

namespace tessera {
namespace {

// [..., n] as [rows, n].
Array as_rows(const Array& array) {
  const Shape leading(array.shape().begin(), array.shape().end() - 1);
  return reshape(array, {leading.numel(), array.size(-1)});
}

// Each of the two factors, which are operands `kFirst` and the next, serves the other's gradient.
template <int kFirst>
bool saves_factor(const Backward& backward, int operand) {
  return (operand == kFirst && backward.needs(kFirst + 1)) ||
         (operand == kFirst + 1 && backward.needs(kFirst));
}

// [..., m] and [..., n] to [m, n]: the gradient of a matrix that every row was multiplied by.
const Op& kSumOfOuterProducts =
    implement("sum_of_outer_products",
              {.kernel =
                   [](const Arguments& /*args*/, LocalCall& call) {
                     multiply_into(call.output(), as_rows(*call.inputs()[0]).transpose(0, 1),
                                   as_rows(*call.inputs()[1]));
                   },
               .gradient =
                   [](const Arguments& /*args*/, Backward& node) {
                     if (node.needs("left"))
                       node.set("left", linear(node.saved("right"), node.grad()));
                     if (node.needs("right"))
                       node.set("right", matmul(node.saved("left"), node.grad()));
                   },
               .saves_operand = saves_factor<0>});

void matmul_kernel(const Arguments& /*args*/, LocalCall& call, kernels::Epilogue* epilogue) {
  const Array& a = *call.inputs()[0];
  const Array& b = *call.inputs()[1];
  if (a.rank() > 1 && b.rank() > 1)
    return multiply_into(call.output(), a, b, {.epilogue = epilogue});
  Array out = call.output();
  if (b.rank() == 1) out = out.unsqueeze(out.rank());
  if (a.rank() == 1) out = out.unsqueeze(out.rank() - 1);
  multiply_into(out, a.rank() == 1 ? a.unsqueeze(0) : a, b.rank() == 1 ? b.unsqueeze(1) : b);
}

// The gradient of the matrix `b` in `a b`. A transposed parameter gets it in its own order.
Tensor right_gradient(const Tensor& a, const Tensor& b, const Tensor& grad) {
  const bool is_transposed = b.defined() && !b.is_contiguous() && strides_of(b.impl())[0] == 1;
  return is_transposed ? transpose(kSumOfOuterProducts(grad, a), 0, 1)
                       : kSumOfOuterProducts(a, grad);
}

// The terms of the gradient of `operand`, one for each batch. Where it was broadcast they are still
// to be added up, and keep the accumulator's precision.
Tensor batched_gradient(const Tensor& left, const Tensor& right, const TensorSpec& operand,
                        const Tensor& grad) {
  const auto batches = [](const Shape& shape) {
    return Shape(shape.begin(), shape.end() - std::min(shape.rank(), 2)).numel();
  };
  if (batches(operand.shape) == batches(grad.shape())) return matmul(left, right);
  const DType wide = accumulator_of(operand.dtype);
  return matmul(left.to(wide), right.to(wide));
}

void matmul_gradient(const Arguments& /*args*/, Backward& backward) {
  const bool is_row = backward.spec("input")->rank() == 1;
  const bool is_column = backward.spec("other")->rank() == 1;
  Tensor grad = backward.grad();
  if (is_column) grad = unsqueeze(grad, -1);
  if (is_row) grad = unsqueeze(grad, -2);

  Tensor b;
  if (backward.needs("input")) {
    b = is_column ? unsqueeze(backward.saved("other"), -1) : backward.saved("other");
    const TensorSpec& input = *backward.spec("input");
    const Tensor gradient = input.rank() <= 2 && b.dim() > 2
                                ? kSumOfOuterProducts(transpose(grad, -1, -2), transpose(b, -1, -2))
                                : batched_gradient(grad, transpose(b, -1, -2), input, grad);
    backward.set("input", is_row ? squeeze(gradient, -2) : gradient);
  }
  if (backward.needs("other")) {
    const Tensor a = is_row ? unsqueeze(backward.saved("input"), 0) : backward.saved("input");
    const Tensor gradient =
        backward.spec("other")->rank() <= 2
            ? right_gradient(a, b, grad)
            : batched_gradient(transpose(a, -1, -2), grad, *backward.spec("other"), grad);
    backward.set("other", is_column ? squeeze(gradient, -1) : gradient);
  }
}

const Op& kMatmul = implement("matmul", {.kernel = KernelWithEpilogue{matmul_kernel},
                                         .gradient = matmul_gradient,
                                         .saves_operand = saves_factor<0>});

void linear_kernel(const Arguments& /*args*/, LocalCall& call, kernels::Epilogue* epilogue) {
  const ArrayList inputs = call.inputs();
  const Blend blend = {.addend = inputs.size() > 2 ? inputs[2] : nullptr, .epilogue = epilogue};
  const bool is_vector = inputs[1]->rank() == 1;
  const Array weight = is_vector ? inputs[1]->unsqueeze(1) : inputs[1]->transpose(0, 1);
  const Array out = is_vector ? call.output().unsqueeze(call.output().rank()) : call.output();
  if (inputs[0]->rank() > 1) return multiply_into(out, *inputs[0], weight, blend);
  multiply_into(out.unsqueeze(0), inputs[0]->unsqueeze(0), weight, blend);
}

void linear_gradient(const Arguments& /*args*/, Backward& backward) {
  const bool is_vector = backward.spec("weight")->rank() == 1;
  const Tensor grad = is_vector ? unsqueeze(backward.grad(), -1) : backward.grad();
  if (backward.needs("bias")) backward.set("bias", grad);
  if (backward.needs("weight")) {
    const Tensor gradient = kSumOfOuterProducts(grad, backward.saved("input"));
    backward.set("weight", is_vector ? squeeze(gradient, 0) : gradient);
  }
  if (backward.needs("input")) {
    const Tensor weight = backward.saved("weight");
    backward.set("input", matmul(grad, is_vector ? unsqueeze(weight, 0) : weight));
  }
}

const Op& kLinear = implement("linear", {.kernel = KernelWithEpilogue{linear_kernel},
                                         .gradient = linear_gradient,
                                         .saves_operand = saves_factor<0>});

void addmm_kernel(const Arguments& args, LocalCall& call, kernels::Epilogue* epilogue) {
  const Scalar beta = args.scalar("beta");
  multiply_into(call.output(), call.input("mat1"), call.input("mat2"),
                {beta.as<double>() == 0 ? nullptr : &call.input("input"), args.scalar("alpha"),
                 beta, epilogue});
}

void addmm_gradient(const Arguments& args, Backward& backward) {
  const auto scaled = [&](const char* name) {
    const Scalar factor = args.scalar(name);
    return factor.as<double>() == 1 ? backward.grad() : mul(backward.grad(), factor);
  };
  if (backward.needs("input")) backward.set("input", scaled("beta"));
  if (!backward.needs("mat1") && !backward.needs("mat2")) return;
  const Tensor grad = scaled("alpha");
  Tensor b;
  if (backward.needs("mat1")) {
    b = backward.saved("mat2");
    backward.set("mat1", matmul(grad, transpose(b, 0, 1)));
  }
  if (backward.needs("mat2")) backward.set("mat2", right_gradient(backward.saved("mat1"), b, grad));
}

const Op& kAddmm = implement("addmm", {.kernel = KernelWithEpilogue{addmm_kernel},
                                       .gradient = addmm_gradient,
                                       .saves_operand = saves_factor<1>});

void add_product_kernel(const Arguments& /*args*/, LocalCall& call, kernels::Epilogue* epilogue) {
  const Array addend = as_rows(call.input("input"));
  multiply_into(as_rows(call.output()), as_rows(call.input("left")), call.input("right"),
                {.addend = &addend, .epilogue = epilogue});
}

void add_product_gradient(const Arguments& /*args*/, Backward& backward) {
  const Tensor& grad = backward.grad();
  backward.set("input", grad);
  if (backward.needs("left"))
    backward.set("left", matmul(grad, transpose(backward.saved("right"), 0, 1)));
  if (backward.needs("right"))
    backward.set("right", kSumOfOuterProducts(backward.saved("left"), grad));
}

// [..., n] plus [..., k] times [k, n]: one more term of a gradient, added as it is made.
[[maybe_unused]] const Op& kAddProduct =
    implement("add_product", {.kernel = KernelWithEpilogue{add_product_kernel},
                              .gradient = add_product_gradient,
                              .saves_operand = saves_factor<1>});

}  // namespace

Tensor matmul(TensorArg input, const Tensor& other, const OutOptions& options) {
  return kMatmul(input, other, options.out);
}

Tensor linear(TensorArg input, const Tensor& weight, const Tensor& bias,
              const OutOptions& options) {
  return kLinear(input, weight, bias, options.out);
}

Tensor addmm(TensorArg input, const Tensor& mat1, const Tensor& mat2, const AddmmOptions& options) {
  return kAddmm(input, mat1, mat2, options.beta, options.alpha, options.out);
}

}  // namespace tessera
