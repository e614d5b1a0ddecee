#pragma once

#include "src/array/kernels/attention.h"

// Attention on the tensor cores, for 16-bit heads of 8, 16... 128 numbers without a mask, from
// compute capability 8.0. Each call returns false, with nothing done, for anything else.
namespace tessera::cuda {

bool fused_attention(const kernels::Attention& call, const Array& out, const Array& log_sums);

bool fused_attention_backward(const kernels::Attention& call,
                              const kernels::AttentionGradients& grads);

}  // namespace tessera::cuda
