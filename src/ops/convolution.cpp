#include "src/array/kernels/convolution.h"

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/convolution.h>
#include <tessera/ops/reductions.h>

#include "src/array/elementwise.h"
#include "src/array/kernels/matmul.h"
#include "src/ops/epilogue.h"
#include "strategies/convolution.h"

namespace tessera {
namespace {

using expr::Exprs;
using kernels::Convolution;
using Unknown = Convolution::Unknown;

void add_to(const Array& sum, const Array& terms) {
  evaluate({&sum}, {&sum, &terms}, {}, accumulator_of(sum.dtype()),
           [](const Exprs& in) -> Exprs { return {in[0] + in[1]}; });
}

// A convolution of a few images as products of three matrices for each group: the filters
// [channels out, taps], the patches [taps, pixels] and the output [channels out, pixels].
class Patches {
 public:
  Patches(const Convolution& conv, std::int64_t first, std::int64_t count)
      : conv_(conv),
        input_(conv.input.narrow(0, first, count)),
        output_(conv.output.narrow(0, first, count).transpose(0, 1)),
        channels_(conv.weight.size(0) / conv.groups),
        taps_(conv.weight.numel() / conv.weight.size(0)),
        pixels_(output_.numel() / output_.size(0)) {}

  void write_output() const {
    const Array bias = conv_.bias ? reshape(conv_.bias, {conv_.groups, channels_, 1}) : Array();
    copy(output_, *product(filters(), patches(), bias).view(output_.shape()));
  }

  void write_input() const {
    const Array sums = zeros_with_padding(accumulator_of(input_.dtype()));
    const Array taps = taps_of(sums);
    const Array terms = *product(filters().transpose(1, 2), output()).view(taps.shape());
    // The taps of a filter overlap, but no one tap meets a pixel twice.
    for (int row = 0; row < taps.size(1); ++row) {
      for (int column = 0; column < taps.size(2); ++column) {
        add_to(taps.select(2, column).select(1, row), terms.select(2, column).select(1, row));
      }
    }
    copy(input_, without_padding(sums));
  }

  // `earlier` may be left out.
  Array add_to_weight(const Array& earlier) const {
    return product(output(), patches().transpose(1, 2), earlier);
  }

 private:
  Array filters() const { return reshape(conv_.weight, {conv_.groups, channels_, taps_}); }
  Array output() const { return reshape(output_, {conv_.groups, channels_, pixels_}); }
  Array patches() const {
    const Array padded = zeros_with_padding(input_.dtype());
    copy(without_padding(padded), input_);
    return *clone(taps_of(padded)).view({conv_.groups, taps_, pixels_});
  }

  static Array product(const Array& a, const Array& b, const Array& addend = {}) {
    Array out({a.size(0), a.size(1), b.size(2)}, accumulator_of(a.dtype()), a.device());
    kernels::matmul({out, a, b, addend});
    return out;
  }

  Array zeros_with_padding(DType dtype) const {
    Shape shape = input_.shape();
    for (int side = 0; side < 2; ++side) shape[2 + side] += 2 * conv_.padding[side];
    return filled(shape, 0, dtype, input_.device());
  }
  Array without_padding(const Array& padded) const {
    return padded.crop({{0, 0, conv_.padding[0], conv_.padding[1]}, input_.shape()});
  }
  // [channel, filter row, filter column, image, output row, output column]
  Array taps_of(const Array& padded) const {
    const std::int64_t row = padded.stride(2);
    return padded.as_strided({padded.size(1), conv_.weight.size(2), conv_.weight.size(3),
                              padded.size(0), output_.size(2), output_.size(3)},
                             {padded.stride(1), conv_.dilation[0] * row, conv_.dilation[1],
                              padded.stride(0), conv_.stride[0] * row, conv_.stride[1]});
  }

  const Convolution& conv_;
  Array input_;
  Array output_;
  std::int64_t channels_;
  std::int64_t taps_;
  std::int64_t pixels_;
};

// Serves any floating dtype on any device.
void convolve_by_patches(const Convolution& conv) {
  constexpr std::int64_t kMostPatchElements = 1 << 22;
  const std::int64_t batch = conv.input.size(0);
  const std::int64_t elements_each = conv.input.size(1) * conv.weight.size(2) *
                                     conv.weight.size(3) * conv.output.size(2) *
                                     conv.output.size(3);
  const std::int64_t step = std::max<std::int64_t>(kMostPatchElements / elements_each, 1);
  Array weight;
  for (std::int64_t first = 0; first < batch; first += step) {
    const Patches patches(conv, first, std::min(step, batch - first));
    if (conv.unknown == Unknown::output) patches.write_output();
    if (conv.unknown == Unknown::input) patches.write_input();
    if (conv.unknown == Unknown::weight) weight = patches.add_to_weight(weight);
  }
  if (weight) copy(conv.weight, *weight.view(conv.weight.shape()));
}

template <Unknown kUnknown>
void convolve(const Arguments& args, LocalCall& call, kernels::Epilogue* epilogue) {
  const Array& result = call.output();
  if (result.numel() == 0) return;
  const bool has_kernel = kernels::convolve.exists_for(result.device()) && result.dtype() != f64;
  const DType dtype = has_kernel && result.dtype() == f16 ? f32 : result.dtype();
  const Array solved =
      dtype == result.dtype() ? result : Array(result.shape(), dtype, result.device());
  const auto array_for = [&](Unknown role, std::string_view name) {
    const Array array = role == kUnknown ? solved : contiguous(cast(call.input(name), dtype));
    return array.rank() == 3 ? array.unsqueeze(0) : array;
  };
  const Array output = array_for(Unknown::output, "grad");
  const Array input = array_for(Unknown::input, "input");
  const Array weight = array_for(Unknown::weight, "weight");
  const Array bias =
      args.has("bias") ? contiguous(cast(call.input("bias"), accumulator_of(dtype))) : Array();
  if (output.numel() == 0 || input.numel() == 0) {
    return bias ? copy(result, bias.unsqueeze(1).unsqueeze(2)) : fill(result, 0);
  }

  const Convolution conv = {output,
                            input,
                            weight,
                            bias,
                            kUnknown,
                            input.size(1) / weight.size(1),
                            height_and_width(args, "stride"),
                            height_and_width(args, "padding"),
                            height_and_width(args, "dilation"),
                            dtype == result.dtype() ? epilogue : nullptr};
  has_kernel ? kernels::convolve(conv) : convolve_by_patches(conv);
  if (dtype != result.dtype()) copy(result, solved);
}

template <Unknown kUnknown>
void convolution_kernel(const Arguments& args, LocalCall& call) {
  convolve<kUnknown>(args, call, nullptr);
}

// A convolution and its two adjoints are one form that is linear in the input, the weight and the
// result's gradient. The gradient of an adjoint is the other two, with what has arrived in place
// of the unknown.
template <Unknown kUnknown>
void adjoint_gradient(const Arguments& args, Backward& backward) {
  constexpr bool kOfInput = kUnknown == Unknown::input;
  const std::string_view known = kOfInput ? "weight" : "input";
  const auto call = [&](std::string_view op, const Tensor& other, const Tensor& third) {
    return find_op(op)(kOfInput ? backward.grad() : other, kOfInput ? other : backward.grad(),
                       third, args.integers("stride"), args.integers("padding"),
                       args.integers("dilation"), args.integer("groups"));
  };
  if (backward.needs("grad")) backward.set("grad", call("conv2d", backward.saved(known), {}));
  if (backward.needs(known)) {
    backward.set(known, call(kOfInput ? "conv2d_weight_backward" : "conv2d_input_backward",
                             like(backward.spec(known)), backward.saved("grad")));
  }
}

const Op& kInputBackward =
    implement("conv2d_input_backward", {.kernel = convolution_kernel<Unknown::input>,
                                        .gradient = adjoint_gradient<Unknown::input>,
                                        .saves = {"weight", "grad"}});
const Op& kWeightBackward =
    implement("conv2d_weight_backward", {.kernel = convolution_kernel<Unknown::weight>,
                                         .gradient = adjoint_gradient<Unknown::weight>,
                                         .saves = {"input", "grad"}});

void conv2d_gradient(const Arguments& args, Backward& backward) {
  const Tensor& grad = backward.grad();
  const auto solve = [&](const Op& op, const Tensor& input, const Tensor& weight) {
    return op(input, weight, grad, args.integers("stride"), args.integers("padding"),
              args.integers("dilation"), args.integer("groups"));
  };
  if (backward.needs("input")) {
    backward.set("input",
                 solve(kInputBackward, like(backward.spec("input")), backward.saved("weight")));
  }
  if (backward.needs("weight")) {
    backward.set("weight",
                 solve(kWeightBackward, backward.saved("input"), like(backward.spec("weight"))));
  }
  if (backward.needs("bias")) {
    backward.set("bias", sum(grad, grad.dim() == 4 ? Dims{0, 2, 3} : Dims{1, 2}));
  }
}

const Op& kConv2d = implement("conv2d", {.kernel = KernelWithEpilogue{convolve<Unknown::output>},
                                         .gradient = conv2d_gradient,
                                         .saves = {"input", "weight"}});

}  // namespace

Tensor conv2d(TensorArg input, const Tensor& weight, const Tensor& bias,
              const Conv2dOptions& options) {
  return kConv2d(input, weight, bias, options.stride, options.padding, options.dilation,
                 options.groups, options.out);
}

}  // namespace tessera
