#pragma once

#include <string>
#include <vector>

#include "src/expr/program.h"

namespace tessera::cuda {

// A program as CUDA statements for one `lane` of the site `at`. They read the members `in<n>`, for
// the nth of `loads`, and `kFirstIndex`; see `device/walk.cuh`.
struct ProgramText {
  explicit ProgramText(const expr::Program& program);

  struct Input {
    int slot;
    DType dtype;
  };
  std::vector<Input> loads, scalars;
  std::vector<int> index_dims;
  std::string statements;
  // An expression for each result, as an element of its dtype.
  std::vector<std::string> results;
};

// The word that `from_bits` turns into `value`, for one of the four compute types.
std::int64_t bits_of(Scalar value, DType type);

// The C++ type in which kernels compute with a dtype.
std::string compute_type_name(DType dtype);

}  // namespace tessera::cuda
