#pragma once

#include <tessera/extend/rule.h>

// What ops share that reduce `input` over `dim`, with or without `keepdim`.
namespace tessera {

// Declares a result for each of `dtypes` and a factor for each dimension. Returns the factors of
// the reduced ones, for the caller to say how they reduce.
std::vector<Factor*> declare_reduction(Rule& rule, std::initializer_list<DType> dtypes);

// `shape` with size 1 in each reduced dimension.
Shape kept_shape(const Arguments& args, const Shape& shape);

// How many elements of a tensor of `shape` go into each result.
std::int64_t reduced_count(const Arguments& args, const Shape& shape);

}  // namespace tessera
