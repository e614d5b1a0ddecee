#include "src/ops/rows.h"

#include "src/array/elementwise.h"
#include "src/array/kernels/normalization.h"
#include "src/array/kernels/softmax.h"

namespace tessera {
namespace {

using kernels::Phase;
using kernels::RowData;
using kernels::Summary;

void summarize_rows(const Array& summary, Summary kind, const Array& input, int first, int last) {
  RowFrame frame(input, first, last);
  if (kind == Summary::exponentials) {
    kernels::softmax({frame.rows(), Phase::summarize, summary, frame.input(input)});
  } else {
    kernels::normalize({frame.rows(), Phase::summarize, summary, frame.input(input), {}, {}, {}});
  }
}

// The longest rows that reduced dimensions make without a copy. An empty one beats all.
std::pair<int, int> longest_rows(const Array& input, const Shape& kept) {
  std::pair<int, int> best = {0, 0};
  std::int64_t longest = 1;
  for (int first = 0; first < input.rank(); ++first) {
    std::int64_t length = 1;
    for (int dim = first, outer = -1; dim < input.rank() && kept[dim] == 1; ++dim) {
      if (input.size(dim) == 0) return {dim, dim + 1};
      if (input.size(dim) == 1) continue;
      if (outer >= 0 && input.stride(outer) != input.stride(dim) * input.size(dim)) break;
      outer = dim;
      length *= input.size(dim);
      if (length > longest) best = {first, dim + 1};
      longest = std::max(longest, length);
    }
  }
  return best;
}

}  // namespace

RowFrame::RowFrame(const Array& lead, int first, int last)
    : shape_(lead.shape()), first_(first), last_(last), split_(first), lead_(view(lead)) {
  for (int split = 0; split <= shape_.rank() && !lead_; ++split) {
    split_ = split;
    lead_ = view(lead);
  }
  if (!lead_) split_ = first;
  for (int dim = 0; dim < shape_.rank(); ++dim) {
    const int group = group_of(dim);
    (group == 0 ? rows_.outer : group == 1 ? rows_.length : rows_.inner) *= shape_[dim];
  }
}

std::optional<RowData> RowFrame::view(const Array& array) const {
  std::int64_t sizes[] = {1, 1, 1};
  std::int64_t strides[] = {0, 1, 0};
  for (int dim = shape_.rank() - 1; dim >= 0; --dim) {
    if (shape_[dim] == 1) continue;
    const int group = group_of(dim);
    if (sizes[group] == 1) strides[group] = array.stride(dim);
    if (array.stride(dim) != strides[group] * sizes[group] && array.numel() > 0)
      return std::nullopt;
    sizes[group] *= shape_[dim];
  }
  return RowData{array.data(), array.dtype(), strides[0], strides[1], strides[2]};
}

// A blocked transpose beforehand is far quicker than a kernel that walks an array the wrong way.
bool RowFrame::lies_like_lead(const RowData& data) const {
  if (!lead_) return true;
  return !(lead_->outer_stride == 1 && data.outer_stride > 1) &&
         !(lead_->stride == 1 && data.stride > 1) &&
         !(lead_->inner_stride == 1 && data.inner_stride > 1);
}

Array RowFrame::make_stand_in(const Array& array) const {
  const Shape sizes = {rows_.outer, rows_.length, rows_.inner};
  const Dims order = lead_ ? Dims{lead_->outer_stride, lead_->stride, lead_->inner_stride}
                           : row_major_strides(sizes);
  const Array memory = Array::ordered_like(order, sizes, array.dtype(), array.device());
  Dims steps = memory.strides();
  Dims strides(shape_.size());
  for (int dim = shape_.rank() - 1; dim >= 0; --dim) {
    strides[dim] = steps[group_of(dim)];
    steps[group_of(dim)] *= shape_[dim];
  }
  return memory.as_strided(shape_, strides);
}

RowData RowFrame::input(const Array& array) {
  if (const auto data = view(array); data && lies_like_lead(*data)) return *data;
  const Array& stand_in = input_stand_ins_.emplace_back(make_stand_in(array));
  copy(stand_in, array);
  return *view(stand_in);
}

RowData RowFrame::output(const Array& array) {
  output_ = &array;
  if (const auto data = view(array)) return *data;
  output_stand_in_ = make_stand_in(array);
  return *view(output_stand_in_);
}

void RowFrame::flush() const {
  if (output_stand_in_) copy(*output_, output_stand_in_);
}

void merge_ranks(const LocalCall& call, const Array& summary, Summary kind, int stage) {
  if (!call.merges(stage)) return;
  const auto combine = [kind](const Array& merged, const Array& parts) {
    kernels::merge_rows(merged, parts, kind);
  };
  copy(summary, call.merge(summary, combine, stage));
}

void summarize_dims(const LocalCall& call, const Array& summary, Summary kind, const Array& input,
                    const Shape& kept) {
  const auto [first, last] = longest_rows(input, kept);
  // The reduced dimensions outside the rows leave several summaries of each result.
  Shape shape = {summary.size(0)};
  Dims merged_dims;
  Dims kept_dims = {0};
  std::int64_t count = 1;
  for (int dim = 0; dim < input.rank(); ++dim) {
    if (dim >= first && dim < last) continue;
    (kept[dim] == 1 ? merged_dims : kept_dims).push_back(shape.rank());
    if (kept[dim] == 1) count *= input.size(dim);
    shape.push_back(input.size(dim));
  }
  if (count == 1) {
    summarize_rows(summary, kind, input, first, last);
  } else {
    const Array parts(shape, summary.dtype(), summary.device());
    summarize_rows(parts, kind, input, first, last);
    merged_dims.append(kept_dims.begin(), kept_dims.end());
    Shape stacked = summary.shape();
    stacked.insert(stacked.begin(), count);
    kernels::merge_rows(
        summary, clone(parts.permute(merged_dims)).reinterpret(summary.dtype(), stacked), kind);
  }
  merge_ranks(call, summary, kind);
}

Array dense_as(const Array& array, DType dtype) {
  return array ? contiguous(cast(array, dtype)) : array;
}

}  // namespace tessera
