#pragma once

#include <tessera/extend/local_call.h>

#include "src/array/kernels/rows.h"

// From the arrays of a call to the rows that summarising kernels take.
namespace tessera {

// Sees arrays of one shape as rows along dimensions [first, last), which are numbered as the other
// dimensions are in row-major order.
class RowFrame {
 public:
  // Arrays that lie in memory as `lead` does need no copy. It must outlive the frame.
  RowFrame(const Array& lead, int first, int last);

  const kernels::Rows& rows() const { return rows_; }
  kernels::RowData input(const Array& array);
  // `flush` must follow the kernel, for the case that this had to be a copy.
  kernels::RowData output(const Array& array);
  void flush() const;
  // The output, or the copy that stands for it until then.
  const Array& written() const { return output_stand_in_ ? output_stand_in_ : *output_; }

 private:
  // 0 for outer, 1 for the row, 2 for inner.
  int group_of(int dim) const { return dim >= first_ && dim < last_ ? 1 : dim < split_ ? 0 : 2; }
  std::optional<kernels::RowData> view(const Array& array) const;
  bool lies_like_lead(const kernels::RowData& data) const;
  Array make_stand_in(const Array& array) const;

  const Shape& shape_;
  int first_;
  int last_;
  // The other dimensions are outer before this one, and inner from it on.
  int split_;
  kernels::Rows rows_;
  std::optional<kernels::RowData> lead_;
  std::vector<Array> input_stand_ins_;
  const Array* output_ = nullptr;
  Array output_stand_in_;
};

// Replaces this rank's summary with that of all the ranks that the stage merges over, if any.
void merge_ranks(const LocalCall& call, const Array& summary, kernels::Summary kind, int stage = 0);

// Calls `run(phase)` once for whole rows, and for split ones before and after their merge.
template <class Run>
void summarize_and_finish(const LocalCall& call, const Array& summary, kernels::Summary kind,
                          const Run& run) {
  if (!call.merges()) return run(kernels::Phase::both);
  run(kernels::Phase::summarize);
  merge_ranks(call, summary, kind);
  run(kernels::Phase::finish);
}

// Writes the `exponentials` or the `moments` of `input` over the dimensions in which `kept`, its
// shape otherwise, has size 1, and over all ranks.
void summarize_dims(const LocalCall& call, const Array& summary, kernels::Summary kind,
                    const Array& input, const Shape& kept);

// One field of a summary, in `shape`.
inline Array field_of(const Array& summary, int index, const Shape& shape) {
  return summary.reinterpret(summary.dtype(), shape,
                             index * shape.numel() * size_of(summary.dtype()));
}

// `array`, contiguous and of this dtype. One that was left out stays so.
Array dense_as(const Array& array, DType dtype);

}  // namespace tessera
