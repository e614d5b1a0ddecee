#include "src/array/kernels/selection.h"

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/selection.h>
#include <tessera/ops/views.h>

#include <algorithm>
#include <limits>

#include "src/array/elementwise.h"
#include "src/array/kernels/indexing.h"

namespace tessera {
namespace {

using expr::Exprs;
using kernels::Order;

constexpr Order kGreatestFirst = {.is_descending = true, .is_nan_first = true};
constexpr Order kLeastFirst = {.is_descending = false, .is_nan_first = false};
constexpr Order kNanThenLeast = {.is_descending = false, .is_nan_first = true};

struct Candidates {
  Array values;
  Array indices;
};

// The elements of `from` at `positions`, which count from `start`.
void take(const Array& to, const Array& from, const Array& positions, int dim,
          std::int64_t start = 0) {
  kernels::gather({to, from, positions, dim, start, start + from.size(dim)});
}

// Fills `best`, whose values may be left out, with the first elements of each row.
void select_from(const Candidates& best, const Array& rows, int dim, Order order,
                 std::int64_t start = 0) {
  kernels::select_first({best.indices, rows, dim, order, start});
  if (best.values) take(best.values, rows, best.indices, dim, start);
}

// Fills `to` with the candidates whose `keys` come first.
void reorder(const Candidates& to, const Candidates& from, const Array& keys, int dim,
             Order order) {
  const Array positions(to.indices.shape(), i64, keys.device());
  kernels::select_first({positions, keys, dim, order});
  take(to.values, from.values, positions, dim);
  take(to.indices, from.indices, positions, dim);
}

// Candidates of one shape travel as one array of i64 words: the indices, then the values.
class Summary {
 public:
  Summary(const Shape& shape, DType dtype, int dim) : shape_(shape), dtype_(dtype), dim_(dim) {}

  Array allocate(Device device) const {
    const std::int64_t count = shape_.numel();
    return Array({count + (count * size_of(dtype_) + kWord - 1) / kWord}, i64, device);
  }

  Candidates view(const Array& words) const {
    return {words.reinterpret(dtype_, shape_, shape_.numel() * kWord),
            words.reinterpret(i64, shape_)};
  }

  // The candidates of a stack of summaries, one after the other along the dimension.
  Candidates join(const Array& stack) const {
    const auto side_by_side = [&](const Array& first) {
      Shape shape = shape_;
      Dims strides = first.strides();
      shape.insert(shape.begin() + dim_, stack.size(0));
      strides.insert(strides.begin() + dim_, stack.size(1) * kWord / size_of(first.dtype()));
      Shape joined = shape_;
      joined[dim_] *= stack.size(0);
      return reshape(first.as_strided(shape, strides), joined);
    };
    const Candidates first = view(stack);
    return {side_by_side(first.values), side_by_side(first.indices)};
  }

 private:
  static constexpr std::int64_t kWord = size_of(i64);

  Shape shape_;
  DType dtype_;
  int dim_;
};

// Makes candidates that lose to every element: the last value, and a higher index than any.
void fill_with_losers(const Candidates& candidates, Order order) {
  const DType dtype = candidates.values.dtype();
  fill(candidates.values,
       is_floating(dtype) && !order.is_nan_first
           ? std::numeric_limits<double>::quiet_NaN()
           : identity_of(order.is_descending ? Reduce::max : Reduce::min, dtype));
  fill(candidates.indices, std::numeric_limits<std::int64_t>::max());
}

// Turns row-major positions in `box` into those in the whole tensor, and keeps their order.
void make_global(const Array& positions, const Box& box, const Shape& whole) {
  const Array local = clone(positions);
  const Dims local_strides = row_major_strides(box.shape);
  const Dims strides = row_major_strides(whole);
  fill(positions, 0);
  for (int dim = 0; dim < whole.rank(); ++dim) {
    evaluate({&positions}, {&positions, &local},
             {local_strides[dim], box.shape[dim], box.start[dim], strides[dim]}, i64,
             [](const Exprs& in) -> Exprs {
               return {in[0] + (fmod(in[1] / in[2], in[3]) + in[4]) * in[5]};
             });
  }
}

// Whether, in mesh order, all ranks offer `k` real candidates with ever higher indices.
bool parts_are_in_order(const TensorSpec& input, int dim, std::int64_t k) {
  const std::vector<int>& axes = input.layout.split_of(dim)->axes;
  const std::vector<std::int64_t> cuts = input.layout.cuts(input.shape, dim);
  const auto is_short = [k](std::int64_t start, std::int64_t end) { return end - start < k; };
  return std::is_sorted(axes.begin(), axes.end()) &&
         std::adjacent_find(cuts.begin(), cuts.end(), is_short) == cuts.end();
}

// The best of all ranks' `rows`, which are the input or, if `is_flat`, its elements in one row.
Candidates merge_best(LocalCall& call, const Array& rows, const Shape& shape, int dim, Order order,
                      bool is_flat) {
  const Summary summary(shape, rows.dtype(), dim);
  const Array words = summary.allocate(rows.device());
  const Candidates own = summary.view(words);
  const std::int64_t k = shape[dim];
  const std::int64_t count = std::min(k, rows.size(dim));
  if (count < k) fill_with_losers(own, order);
  select_from({own.values.narrow(dim, 0, count), own.indices.narrow(dim, 0, count)}, rows, dim,
              order, is_flat ? 0 : call.box(0).start[dim]);
  if (is_flat && count > 0) make_global(own.indices, call.box(0), call.spec(0).shape);

  const bool is_in_order = !is_flat && parts_are_in_order(call.spec(0), dim, k);
  return summary.view(call.merge(words, [&](const Array& merged, const Array& parts) {
    Candidates all = summary.join(parts);
    if (!is_in_order) {
      // Ties go to the earliest candidate, so that must be the one with the lowest index.
      const Summary joined(all.values.shape(), rows.dtype(), dim);
      const Candidates by_index = joined.view(joined.allocate(rows.device()));
      reorder(by_index, all, all.indices, dim, kLeastFirst);
      all = by_index;
    }
    reorder(summary.view(merged), all, all.values, dim, order);
  }));
}

// Fills the results, the last of which is the indices, with the first `k` of each row.
void select_results(const Arguments& args, LocalCall& call, Order order,
                    std::optional<std::int64_t> k) {
  const Array& input = call.input("input");
  const bool is_flat = !args.has("dim") || input.rank() == 0;
  const Array rows = is_flat ? reshape(input, {input.numel()}) : input;
  const int dim = is_flat ? 0 : wrap_dim(args.integer("dim"), input.rank());
  Shape shape = rows.shape();
  if (k) shape[dim] = is_flat ? 1 : *k;

  const Candidates results = {call.outputs().size() == 2 ? *call.output().view(shape) : Array(),
                              *call.outputs().back()->view(shape)};
  if (!call.merges()) return select_from(results, rows, dim, order);
  const Candidates best = merge_best(call, rows, shape, dim, order, is_flat);
  if (results.values) copy(results.values, best.values);
  copy(results.indices, best.indices);
}

void topk_kernel(const Arguments& args, LocalCall& call) {
  select_results(args, call, args.flag("largest") ? kGreatestFirst : kLeastFirst,
                 args.integer("k"));
}

void sort_kernel(const Arguments& args, LocalCall& call) {
  select_results(args, call, args.flag("descending") ? kGreatestFirst : kLeastFirst, std::nullopt);
}

void max_kernel(const Arguments& args, LocalCall& call) {
  select_results(args, call, kGreatestFirst, 1);
}
void min_kernel(const Arguments& args, LocalCall& call) {
  select_results(args, call, kNanThenLeast, 1);
}

// The values are a gather by the indices.
void values_gradient(const Arguments& args, Backward& backward) {
  static const Op& gather_backward = find_op("gather_backward");
  const Spec& input = backward.spec("input");
  const int dim = wrap_dim(args.integer("dim"), input->rank());
  const auto with_dim = [&](const Tensor& tensor) {
    return tensor.dim() < input->rank() ? unsqueeze(tensor, dim) : tensor;
  };
  backward.set("input", gather_backward(like(input), dim, with_dim(backward.saved("indices")),
                                        with_dim(backward.grad_or_zeros(0))));
}

const Op& implement_with_values(std::string_view name,
                                void (*kernel)(const Arguments&, LocalCall&)) {
  return implement(name, {.kernel = kernel, .gradient = values_gradient, .saves = {"indices"}});
}

const Op& kTopk = implement_with_values("topk", topk_kernel);
const Op& kSort = implement_with_values("sort", sort_kernel);
const Op& kMaxDim = implement_with_values("max_dim", max_kernel);
const Op& kMinDim = implement_with_values("min_dim", min_kernel);
const Op& kArgmax = implement("argmax", {.kernel = max_kernel});
const Op& kArgmin = implement("argmin", {.kernel = min_kernel});

ValuesAndIndices named(Tensors results) { return {std::move(results[0]), std::move(results[1])}; }

}  // namespace

ValuesAndIndices topk(TensorArg input, std::int64_t k, std::int64_t dim,
                      const TopkOptions& options) {
  return named(kTopk.all(input, k, dim, options.largest, options.out));
}

ValuesAndIndices sort(TensorArg input, std::int64_t dim, const SortOptions& options) {
  return named(kSort.all(input, dim, options.descending, options.out));
}

ValuesAndIndices max_dim(TensorArg input, std::int64_t dim, const ExtremeOptions& options) {
  return named(kMaxDim.all(input, dim, options.keepdim, options.out));
}

ValuesAndIndices min_dim(TensorArg input, std::int64_t dim, const ExtremeOptions& options) {
  return named(kMinDim.all(input, dim, options.keepdim, options.out));
}

Tensor argmax(TensorArg input, std::int64_t dim, const ExtremeOptions& options) {
  return kArgmax(input, dim, options.keepdim, options.out);
}

Tensor argmax(TensorArg input, const ExtremeOptions& options) {
  return kArgmax(input, std::nullopt, options.keepdim, options.out);
}

Tensor argmin(TensorArg input, std::int64_t dim, const ExtremeOptions& options) {
  return kArgmin(input, dim, options.keepdim, options.out);
}

Tensor argmin(TensorArg input, const ExtremeOptions& options) {
  return kArgmin(input, std::nullopt, options.keepdim, options.out);
}

}  // namespace tessera
