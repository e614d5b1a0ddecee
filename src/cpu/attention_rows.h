#pragma once

#include "src/cpu/gemm.h"

// The vector code of attention, on blocks of f32 or f64 whose rows are dense and padded to whole
// cache lines. The padding may hold anything, and may be overwritten.
namespace tessera::cpu {

struct Block {
  Matrix values;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// Row i sees only its first `visible + i` columns.
struct Scores : Block {
  std::int64_t visible = 0;
};

struct AttentionRows {
  // Whether any element of a mask lets a key through. The ones and zeros of a bool mask become
  // terms to add.
  bool (*open_mask)(const Block& mask, bool is_bool);
  // Takes the scores into each row's running maximum and sum of exponentials, and replaces them by
  // those exponentials. `decays` gets the factors by which the earlier ones have shrunk.
  void (*exponentiate)(const Scores& scores, double* maxima, double* sums, double* decays);
  // Replaces the scores by their weights, and the weights' `gradients` by the scores'. `means` are
  // the weighted means of those gradients over whole rows.
  void (*differentiate)(const Scores& scores, const Matrix& gradients, const double* log_sums,
                        const double* means);
  void (*scale_rows)(const Block& block, const double* factors);
  void (*dot_rows)(double* dots, const Block& a, const Matrix& b);
};

// In the instruction set that suits this processor.
const AttentionRows& attention_rows(DType dtype);

}  // namespace tessera::cpu
