#pragma once

#include <tessera/extend/array.h>
#include <tessera/placement.h>

#include "src/array/kernels/elementwise.h"
#include "src/expr/expr.h"

// Everyday work on local arrays, on any device, beyond what custom kernels are given.
namespace tessera {

Array filled(const Shape& shape, Scalar value, DType dtype, Device device);

// A row-major copy.
Array clone(const Array& array);
// These return `array` itself, or a view of it, where that will do.
Array reshape(const Array& array, const Shape& shape);
Array to_device(const Array& array, Device device);

// Row-major elements to and from the host's own memory.
Array upload(const void* elements, const Shape& shape, DType dtype, Device device);
void download(void* elements, const Array& array);

// The value that leaves any other unchanged when they combine.
Scalar identity_of(Reduce reduce, DType dtype);

// Maps a loaded input for each array, and one value for each scalar, to the results.
using Formula = expr::Exprs (*)(const expr::Exprs& inputs);

// Runs `formula`, whose program is built once for each combination of dtypes. Its inputs are the
// arrays, then the scalars; all are converted to `compute` first.
//
//   evaluate({&out}, {&x, &mean}, {eps}, f32, [](const Exprs& in) -> Exprs { ... });
void evaluate(std::initializer_list<const Array*> outputs,
              std::initializer_list<const Array*> arrays, std::initializer_list<Scalar> scalars,
              DType compute, Formula formula);

// The same, with the one result reduced to `out` as by `kernels::fold`. The arrays broadcast
// together to the shape that is walked.
void evaluate_reduced(const Array& out, Reduce reduce, std::initializer_list<const Array*> arrays,
                      std::initializer_list<Scalar> scalars, DType compute, Formula formula,
                      double divisor = 1);

}  // namespace tessera
