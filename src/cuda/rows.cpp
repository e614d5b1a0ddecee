#include "src/cuda/device/rows.h"

#include "src/array/elementwise.h"
#include "src/array/kernels/losses.h"
#include "src/array/kernels/normalization.h"
#include "src/array/kernels/softmax.h"
#include "src/cuda/launch.h"

namespace tessera::cuda {
namespace {

using kernels::Phase;
using kernels::RowData;
using kernels::Summary;
using std::int64_t;

static_assert(int(Phase::summarize) == kSummarize && int(Phase::finish) == kFinish &&
              int(Phase::both) == kBoth);
static_assert(int(Summary::sums) == kSums && int(Summary::exponentials) == kExponentials &&
              int(Summary::moments) == kMoments);

RowOperand operand_of(const RowData& rows) {
  return {rows.data, rows.outer_stride, rows.stride, rows.inner_stride};
}

void merge(const Array& merged, const Array& parts, int64_t fields, int64_t rows, Summary summary) {
  const int team = interleaved_team(rows, divide_up(parts.size(0), 8));
  launch({"rows", "merge_rows", {merged.dtype(), summary}}, blocks_for(rows * team),
         MergeArgs{merged.data(), parts.data(), parts.size(0), fields, rows, team});
}

void run_merge_rows(const Array& merged, const Array& parts, Summary summary) {
  if (merged.numel() == 0) return;
  merge(merged, parts, merged.size(0), merged.numel() / merged.size(0), summary);
}

struct RowKernel {
  std::string_view file, function;
  Summary summary;
  int fields;
  // The most f32 values of each operand that a thread's registers hold.
  int most_values;
};

// Spreads one call of a row kernel over threads. A row that a block can hold is read once. A longer
// one is summarised in parts, which merge as those of several ranks do, and is then read again.
class RowCall {
 public:
  RowCall(const RowKernel& kernel, const kernels::Rows& rows, const Array& summary,
          const RowData& input, const RowData& grad, const RowData& output, bool option)
      : kernel_(kernel), summary_(summary), operands_{input, grad, output}, option_(option) {
    const int64_t apart = rows.inner > 1 ? input.inner_stride : input.outer_stride;
    is_interleaved_ = rows.count() > 1 && rows.length > 1 && apart != 0 && apart < input.stride;
    is_dense_ = rows.length >= kShortestDense && rows.inner == 1 && !is_interleaved_;
    for (const RowData& operand : operands_) is_dense_ &= !operand.data || operand.stride == 1;
    const bool is_short = rows.length <= kUsualValues * kBlockThreads;
    const bool has_packs = is_dense_ && rows.length % pack_width(u8) == 0;
    values_ = is_short && !has_packs ? kUsualValues : kernel.most_values;
    if (summary.dtype() == f64) values_ /= 2;
    const int64_t threads = divide_up(rows.length, values_);
    args.team = is_interleaved_ ? interleaved_team(rows.count(), threads) : team_covering(threads);
    args.parts = std::max<int64_t>(divide_up(threads, args.team), 1);
    args.rows = args.groups = rows.count();
    args.rows_of_team = 1;
    args.inner = rows.inner;
    args.length = rows.length;
    args.input = operand_of(input);
    args.grad = operand_of(grad);
    args.output = operand_of(output);
  }

  // Gives each team several rows, as far as enough threads remain to fill a large GPU.
  void share_teams() {
    constexpr int64_t kEnoughThreads = 1 << 16, kMostRows = 64;
    args.rows_of_team = std::clamp<int64_t>(threads() / kEnoughThreads, 1, kMostRows);
    args.groups = divide_up(args.rows, args.rows_of_team);
  }

  void run(Phase phase) {
    if (args.rows == 0) return;
    if (args.parts == 1 || phase == Phase::finish) return launch_phase(phase, summary_);
    const Array parts({args.parts, kernel_.fields, args.rows}, summary_.dtype(), Device::cuda);
    launch_phase(Phase::summarize, parts);
    merge(summary_, parts, kernel_.fields, args.rows, kernel_.summary);
    if (phase == Phase::both) launch_phase(Phase::finish, summary_);
  }

  RowArgs args{};

 private:
  static constexpr int kUsualValues = 16;
  // Shorter rows share one kernel, whatever the size of their teams.
  static constexpr int kShortestDense = 256;

  int64_t threads() const { return args.groups * args.parts * args.team; }

  int width() const {
    int width = pack_width(u8);
    for (const RowData& rows : operands_) {
      if (rows.data) width = std::min(width, pack_width(rows.dtype));
    }
    bool fits = args.length % width == 0 && !is_interleaved_ &&
                is_aligned(args.weight, kPackBytes) && is_aligned(args.bias, kPackBytes);
    for (const RowData& rows : operands_) {
      if (!rows.data) continue;
      fits = fits && rows.stride == 1 && is_aligned(rows.data, width * size_of(rows.dtype)) &&
             (args.rows == args.inner || rows.outer_stride % width == 0) &&
             (args.inner == 1 || rows.inner_stride % width == 0);
    }
    return fits ? width : 1;
  }

  void launch_phase(Phase phase, const Array& summary) {
    args.summary = summary.data();
    launch({kernel_.file,
            kernel_.function,
            {summary.dtype(), operands_[0].dtype, operands_[1].dtype, operands_[2].dtype, width(),
             values_, is_interleaved_, is_dense_ ? args.team : 0, phase, option_}},
           blocks_for(threads()), args);
  }

  RowKernel kernel_;
  const Array& summary_;
  RowData operands_[3];
  bool option_;
  bool is_interleaved_;
  bool is_dense_;
  int values_;
};

void run_softmax(const kernels::Softmax& call) {
  RowCall({"softmax", "softmax", Summary::exponentials, 2, 32}, call.rows, call.summary, call.input,
          {}, call.output, call.is_log)
      .run(call.phase);
}

void run_softmax_backward(const kernels::SoftmaxBackward& call) {
  RowCall({"softmax", "softmax_backward", Summary::sums, 1, 32}, call.rows, call.summary,
          call.result, call.grad, call.output, call.is_log)
      .run(call.phase);
}

void run_normalize(const kernels::Normalize& call) {
  RowCall rows({"normalization", "normalize", Summary::moments, 3, 32}, call.rows, call.summary,
               call.input, {}, call.output, call.centers);
  rows.args.weight = call.weight.data();
  rows.args.bias = call.bias.data();
  rows.args.eps = call.eps;
  rows.run(call.phase);
}

void run_normalize_backward(const kernels::NormalizeBackward& call) {
  RowCall rows({"normalization", "normalize_backward", Summary::sums, 2, 16}, call.rows,
               call.summary, call.input, call.grad, call.output, call.centers);
  rows.share_teams();
  const auto sums_for = [&](const Array& gradient) {
    if (!gradient || call.phase == Phase::summarize) return Array();
    return Array({rows.args.groups, call.rows.length}, gradient.dtype(), Device::cuda);
  };
  const Array weight_sums = sums_for(call.weight_grad), bias_sums = sums_for(call.bias_grad);
  rows.args.moments = call.moments.data();
  rows.args.weight = call.weight.data();
  rows.args.weight_sums = weight_sums.data();
  rows.args.bias_sums = bias_sums.data();
  rows.args.eps = call.eps;
  rows.run(call.phase);
  const Shape one_row = {1, call.rows.length};
  if (weight_sums) reduce_into(reshape(call.weight_grad, one_row), weight_sums, Reduce::sum);
  if (bias_sums) reduce_into(reshape(call.bias_grad, one_row), bias_sums, Reduce::sum);
}

void launch_on_targets(std::string_view function, const kernels::Rows& rows,
                       const RowData& elements, const kernels::Targets& targets,
                       const Array& values, const Array& weight, FaultRecord* fault) {
  launch({"losses", function, {values.dtype(), elements.dtype}}, blocks_for(rows.count()),
         TargetArgs{rows.count(), rows.inner, rows.length, operand_of(elements), values.data(),
                    weight.data(), targets.indices.data<int64_t>(), targets.first_class,
                    targets.classes, targets.ignored, fault});
}

void run_pick_targets(const kernels::PickTargets& call) {
  launch_on_targets("pick_targets", call.rows, call.input, call.targets, call.summary, call.weight,
                    fault_record());
}

void run_place_targets(const kernels::PlaceTargets& call) {
  launch_on_targets("place_targets", call.rows, call.output, call.targets, call.values, {},
                    nullptr);
}

const bool registered =
    kernels::merge_rows.implement(Device::cuda, run_merge_rows) &&
    kernels::softmax.implement(Device::cuda, run_softmax) &&
    kernels::softmax_backward.implement(Device::cuda, run_softmax_backward) &&
    kernels::normalize.implement(Device::cuda, run_normalize) &&
    kernels::normalize_backward.implement(Device::cuda, run_normalize_backward) &&
    kernels::pick_targets.implement(Device::cuda, run_pick_targets) &&
    kernels::place_targets.implement(Device::cuda, run_place_targets);

}  // namespace
}  // namespace tessera::cuda
