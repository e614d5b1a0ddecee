#pragma once

#include <tessera/tensor.h>

#include <optional>
#include <vector>

#include "src/layout/json.h"

namespace tessera::verify {

// A whole tensor in the host's memory, so that answers are judged without the code under test.
struct Values {
  Shape shape;
  DType dtype = f32;
  // Row-major. Floats are in the first, and all other dtypes in the second.
  std::vector<double> reals = {};
  std::vector<std::int64_t> integers = {};
  // How an input lies in memory; empty for row-major.
  Dims strides = {};
};

// A collective, unless the tensor is replicated.
Values read_values(const Tensor& tensor);

// The same, with the strides that the tensor has.
Values read_input(const Tensor& tensor);

Values zero_values(const Shape& shape, DType dtype);

// From `{"values":[[1,2],[3,4]],"dtype":"f32"}`, rounded to the dtype. A `shape` overrides the
// nesting.
Values inline_values(const Json& description);

// The bits of the elements, folded into `hash`.
std::uint64_t mix_values(std::uint64_t hash, const Values& values);

// What is left open depends on the dtype.
struct Tolerance {
  std::optional<double> relative = {};
  std::optional<double> absolute = {};

  double relative_for(DType dtype) const;
  double absolute_for(DType dtype) const;
};

// These throw an error that names `what` and says how it differs.
void expect_same_type(std::string_view what, const Values& got, const Values& want);
void expect_close(std::string_view what, const Values& got, const Values& want,
                  const Tolerance& tolerance);

}  // namespace tessera::verify
