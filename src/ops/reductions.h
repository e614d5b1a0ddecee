#pragma once

#include <tessera/extend/local_call.h>
#include <tessera/extend/op.h>

// What the kernels and gradients share of ops that reduce `input` over `dim`.
namespace tessera {

// This rank's part of the input. A `dtype` converts it first, which only matters where it rounds.
Array converted_input(const Arguments& args, const LocalCall& call);

// A result or its gradient, with size 1 in each reduced dimension, so that it broadcasts back.
Tensor with_kept_dims(const Arguments& args, const Tensor& result, const Shape& input_shape);

// The gradient of the `max` or `min` of `values`, split evenly between those that tie.
Tensor share_among_extremes(const Arguments& args, const Tensor& values, Reduce reduce,
                            const Tensor& gradient);

}  // namespace tessera
