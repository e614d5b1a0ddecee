#include "src/array/kernels/softmax.h"

#define HWY_TARGET_INCLUDE "src/cpu/softmax.cpp"
#include "src/cpu/row_strips.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

template <class Form, class T = typename Form::Value>
void find_maxima(const RowBlock& block) {
  constexpr T kLowest = -std::numeric_limits<T>::infinity();
  const auto larger = [](Vec<T> a, Vec<T> b) TESSERA_BODY { return max_or_second(b, a); };
  for_each_strip<Form>(block, 0, [&](const Strip<Form>& strip) TESSERA_BODY {
    const auto x = strip.input(0);
    const auto step = [&](Vec<T> most, auto at)
                          TESSERA_BODY { return larger(most, at.read(x, kLowest)); };
    strip.put_max(strip.fold(splat(kLowest), step, larger), block.field<T>(0));
  });
}

// How many elements equal `greatest`, lane by lane, or NaN if one is.
template <class Form, class T = typename Form::Value>
HWY_NOINLINE Vec<T> count_ties(Strip<Form> strip, Vec<T> greatest) {
  const auto x = strip.input(0);
  return strip.sum([&](auto at) TESSERA_BODY {
    const Vec<T> value = at.read(x);
    return hn::IfThenElse(hn::IsNaN(value), value,
                          hn::IfThenElseZero(value == greatest, splat<T>(1)));
  });
}

// With `keeps`, the exponentials are left in the spare tile.
template <class Form, class T = typename Form::Value>
void sum_exponentials(const RowBlock& block, bool keeps) {
  for_each_strip<Form>(block, 4, [&](const Strip<Form>& strip) TESSERA_BODY {
    const auto x = strip.input(0);
    const auto kept = strip.spare();
    const Vec<T> greatest = strip.get(block.field<T>(0));
    // Nothing is subtracted from an infinity, since NaN must mean that the row holds one.
    const auto is_finite = hn::IsFinite(greatest);
    Vec<T> ties = greatest;
    if (!hn::AllTrue(Tag<T>(), is_finite)) [[unlikely]]
      ties = count_ties(strip, greatest);
    const Vec<T> sum = strip.sum([&](auto at) TESSERA_BODY {
      const Vec<T> term = exp_bounded(at.read(x) - greatest);
      if (keeps) at.write(term, kept);
      return term;
    });
    strip.put_sum(hn::IfThenElse(is_finite, sum, ties), block.field<T>(1));
  });
}

template <class Form, class T = typename Form::Value>
void finish_softmax(const RowBlock& block, bool is_log, bool is_kept) {
  // The reciprocal or the logarithm of the sum.
  T adjustments[kMaxBlockRows];
  compute_per_row(block, adjustments, [&](auto at) TESSERA_BODY {
    const Vec<T> greatest = at.read({block.field<T>(0)});
    const Vec<T> nan_if_infinite = greatest * splat<T>(0);
    const Vec<T> sum = at.read({block.field<T>(1)}) + nan_if_infinite;
    return is_log ? log(sum) : splat<T>(1) / sum;
  });
  for_each_strip<Form>(block, block.summarizes() ? 0 : 4,
                       [&](const Strip<Form>& strip) TESSERA_BODY {
                         const auto x = strip.input(0);
                         const Vec<T> greatest = strip.get(block.field<T>(0));
                         const Vec<T> adjustment = strip.get(adjustments);
                         if (is_kept) {
                           const auto kept = strip.spare();
                           strip.write([&](auto at) TESSERA_BODY {
                             return at.read({kept.data, kept.step}) * adjustment;
                           });
                         } else {
                           strip.write([&](auto at) TESSERA_BODY {
                             const Vec<T> gap = at.read(x) - greatest;
                             return is_log ? gap - adjustment : exp_bounded(gap) * adjustment;
                           });
                         }
                       });
}

template <class Form, class T = typename Form::Value>
void softmax_block(const RowBlock& block, bool is_log) {
  const bool keeps = block.phase == kernels::Phase::both && !is_log;
  if (block.summarizes()) {
    find_maxima<Form>(block);
    sum_exponentials<Form>(block, keeps);
  }
  if (block.finishes()) finish_softmax<Form>(block, is_log, keeps);
}

template <class Form, class T = typename Form::Value>
void softmax_backward_block(const RowBlock& block, bool is_log) {
  T* sums = block.field<T>(0);
  if (block.summarizes()) {
    for_each_strip<Form>(block, 0, [&](const Strip<Form>& strip) TESSERA_BODY {
      const auto y = strip.input(0), grad = strip.input(1);
      const Vec<T> sum = strip.sum([&](auto at) TESSERA_BODY {
        return is_log ? at.read(grad) : at.read(grad) * at.read(y);
      });
      strip.put_sum(sum, sums);
    });
  }
  if (!block.finishes()) return;
  for_each_strip<Form>(block, 4, [&](const Strip<Form>& strip) TESSERA_BODY {
    const auto y = strip.input(0), grad = strip.input(1);
    const Vec<T> sum = strip.get(sums);
    strip.write([&](auto at) TESSERA_BODY {
      return is_log ? hn::NegMulAdd(exp_bounded(at.read(y)), sum, at.read(grad))
                    : at.read(y) * (at.read(grad) - sum);
    });
  });
}

void softmax(const kernels::Softmax& call) {
  const RowJob job = {call.rows, call.phase,   call.summary, kernels::Summary::exponentials,
                      2,         {call.input}, call.output};
  const RowWalk walk(job);
  with_form(walk, [&]<class Form>(Form) {
    walk.run([&](const RowBlock& block) { softmax_block<Form>(block, call.is_log); });
  });
}

void softmax_backward(const kernels::SoftmaxBackward& call) {
  const RowJob job = {
      call.rows,  call.phase, call.summary, kernels::Summary::sums, 1, {call.result, call.grad},
      call.output};
  const RowWalk walk(job);
  with_form(walk, [&]<class Form>(Form) {
    walk.run([&](const RowBlock& block) { softmax_backward_block<Form>(block, call.is_log); });
  });
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {
static const bool registered =
    kernels::softmax.implement(Device::cpu, TESSERA_BEST(softmax)) &&
    kernels::softmax_backward.implement(Device::cpu, TESSERA_BEST(softmax_backward));
}
#endif
