// A window's mean is a mean along the height of means along the width, so each pass is one of the
// reductions that every device has.
#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/convolution.h>

#include <numeric>

#include "src/array/elementwise.h"

namespace tessera {
namespace {

using expr::Exprs;

// `array` with dimension `dim` divided into `count` equal runs, which follow as a new dimension.
Array in_runs(const Array& array, int dim, std::int64_t count) {
  Shape shape = array.shape();
  shape.insert(shape.begin() + dim, count);
  shape[dim + 1] /= count;
  return *array.view(shape);
}

// Calls `visit(means, windows, length)` on views that together cover both arrays. The pattern of
// windows repeats, and each call takes one window from every repeat.
template <class Visit>
void for_each_window(const Array& pooled, const Array& whole, int dim, const Visit& visit) {
  const std::int64_t repeats = std::gcd(pooled.size(dim), whole.size(dim));
  const std::int64_t count = pooled.size(dim) / repeats;
  const std::int64_t size = whole.size(dim) / repeats;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t start = i * size / count;
    const std::int64_t length = ((i + 1) * size + count - 1) / count - start;
    visit(in_runs(pooled, dim, repeats).narrow(dim + 1, i, 1),
          in_runs(whole, dim, repeats).narrow(dim + 1, start, length), length);
  }
}

// An array that has the height of `pooled` and the width of `whole`.
Array halfway(const Array& pooled, const Array& whole) {
  Shape shape = pooled.shape();
  shape.back() = whole.size(-1);
  return Array(shape, accumulator_of(pooled.dtype()), pooled.device());
}

void pool(const Array& pooled, const Array& whole, int dim) {
  for_each_window(pooled, whole, dim,
                  [](const Array& means, const Array& windows, std::int64_t length) {
                    reduce_into(means, windows, Reduce::sum, static_cast<double>(length));
                  });
}

// Gives each element of the windows its share of their gradient.
void share_out(const Array& means, const Array& windows, std::int64_t length) {
  const Array shares(means.shape(), windows.dtype(), means.device());
  evaluate({&shares}, {&means}, {length}, accumulator_of(windows.dtype()),
           [](const Exprs& in) -> Exprs { return {in[0] / in[1]}; });
  copy(windows, shares);
}

// The adjoint of `pool`.
void spread(const Array& whole, const Array& pooled, int dim) {
  const bool overlaps = whole.size(dim) % pooled.size(dim) != 0;
  if (!overlaps) return for_each_window(pooled, whole, dim, share_out);
  fill(whole, 0);
  for_each_window(
      pooled, whole, dim, [](const Array& means, const Array& windows, std::int64_t length) {
        evaluate({&windows}, {&windows, &means}, {length}, accumulator_of(windows.dtype()),
                 [](const Exprs& in) -> Exprs { return {in[0] + in[1] / in[2]}; });
      });
}

std::int64_t area_of(const Shape& images) { return images[images.rank() - 2] * images.back(); }

void pooling_kernel(const Arguments& /*args*/, LocalCall& call) {
  const Array& out = call.output();
  const Array& input = call.input("input");
  if (out.numel() == 0) return;
  if (area_of(out.shape()) == 1) {
    return reduce_into(out, input, Reduce::sum,
                       static_cast<double>(area_of(call.spec("input").shape)));
  }
  const Array rows = halfway(out, input);
  pool(rows, input, out.rank() - 2);
  pool(out, rows, out.rank() - 1);
}

void pooling_backward_kernel(const Arguments& /*args*/, LocalCall& call) {
  const Array& out = call.output();
  const Array& grad = call.input("grad");
  if (grad.numel() == 0) return fill(out, 0);
  if (area_of(grad.shape()) == 1) return share_out(grad, out, area_of(call.output_spec().shape));
  const Array rows = halfway(grad, out);
  spread(rows, grad, out.rank() - 1);
  spread(out, rows, out.rank() - 2);
}

const Op& kPoolingBackward = implement(
    "adaptive_avg_pool2d_backward",
    {.kernel = pooling_backward_kernel,
     .gradient = [](const Arguments& /*args*/, Backward& backward) {
       const Shape& pooled = backward.spec("grad")->shape;
       backward.set("grad",
                    adaptive_avg_pool2d(backward.grad(), Dims(pooled.end() - 2, pooled.end())));
     }});

void pooling_gradient(const Arguments& /*args*/, Backward& backward) {
  backward.set("input", kPoolingBackward(like(backward.spec("input")), backward.grad()));
}

const Op& kPooling =
    implement("adaptive_avg_pool2d", {.kernel = pooling_kernel, .gradient = pooling_gradient});

}  // namespace

Tensor adaptive_avg_pool2d(TensorArg input, const DimsArg& output_size, const OutOptions& options) {
  return kPooling(input, output_size, options.out);
}

}  // namespace tessera
