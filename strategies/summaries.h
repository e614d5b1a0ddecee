#pragma once

#include <tessera/extend/rule.h>

// What ops share that summarise `input` over `dim`, with or without `keepdim`.
namespace tessera {

// The fields of the summaries in `src/array/kernels/rows.h`.
inline constexpr int kExponentialFields = 2;
inline constexpr int kMomentFields = 3;

// `shape`, after a first dimension of `fields`.
Shape summary_shape(int fields, const Shape& shape);

// Declares a result for each of `dtypes`, and after them their summary, of dtype `compute`.
void declare_summarized(Rule& rule, std::initializer_list<DType> dtypes, int fields, DType compute);

// The rule of such an op's gradient. Its tensors are `input`, `summary`, and any others in the
// shape of a result.
void summarized_gradient_rule(const Arguments& args, Rule& rule);

}  // namespace tessera
