#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

// What the kernels that summarise rows have in common.
//
// A summary is a contiguous array, [fields, outer * inner] in some shape that starts with `fields`.
// Its dtype, f32 or f64, is the one that the kernel computes in.
namespace tessera::kernels {

// `outer * inner` rows of `length` elements, numbered with `inner` fastest. Any size may be 0.
struct Rows {
  std::int64_t outer = 1;
  std::int64_t length = 1;
  std::int64_t inner = 1;

  std::int64_t count() const { return outer * inner; }
};

// Where the elements of such rows lie. Each operand has its own floating dtype and its own strides,
// which count elements. Outputs overlap nothing. The usual cases, and the ones to make fast, are
// `stride == 1` and, for a leading dimension or a transposed tensor, another stride being 1.
struct RowData {
  std::byte* data = nullptr;
  DType dtype = f32;
  std::int64_t outer_stride = 0;
  std::int64_t stride = 0;
  std::int64_t inner_stride = 0;
};

// A row that is split between ranks takes two calls, with a merge between them.
enum class Phase : std::uint8_t {
  summarize,  // Writes the summary. There is no output.
  finish,     // Reads the summary, which stands for the whole row, and writes the output.
  both,       // Writes the summary and the output.
};

enum class Summary : std::uint8_t {
  // Every field adds up.
  sums,
  // Field 0 is the greatest element that is not NaN, or -inf if there is none. Field 1 is the sum
  // of `x == greatest ? 1 : exp(x - greatest)`, so it is NaN only if an element is. Any further
  // fields add up.
  exponentials,
  // The number of elements, their mean, and the sum of their squared deviations from it. All three
  // are 0 for an empty row. They must stay accurate where the mean dwarfs the deviations.
  moments,
};

// Merges the summaries in `parts`, which is contiguous and has one more dimension in front than
// `merged`. It may have no parts.
inline constinit Kernel<const Array& /*merged*/, const Array& /*parts*/, Summary> merge_rows{
    "merge_rows"};

}  // namespace tessera::kernels
