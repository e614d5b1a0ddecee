#include "src/array/kernels/normalization.h"

#include "src/array/elementwise.h"
#include "src/cpu/runs.h"

#define HWY_TARGET_INCLUDE "src/cpu/normalization.cpp"
#include "src/cpu/row_strips.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// A weight or a bias, as a vector for each position. One that is left out is `neutral` everywhere.
template <class T>
class PerPosition {
 public:
  PerPosition(const Array& values, T neutral, bool is_across) {
    store(splat(neutral), neutral_);
    if (!values) return;
    if (is_across) {
      spread_ = clone(values.as_strided({values.numel(), kLanes<T>}, {1, 0}));
      cursor_ = {spread_.data<T>(), kLanes<T>};
    } else {
      cursor_ = {values.data<T>()};
    }
  }
  PerPosition(const PerPosition&) = delete;
  PerPosition& operator=(const PerPosition&) = delete;

  Cursor<const T> from(int64_t start) const {
    return {cursor_.data + start * cursor_.step, cursor_.step};
  }

 private:
  alignas(64) T neutral_[kLanes<T>];
  Array spread_;
  Cursor<const T> cursor_ = {neutral_, 0};
};

// A sum over all rows for each position. Every slab, and across rows every lane, keeps its own.
template <class T>
class ColumnSums {
 public:
  ColumnSums(const Array& total, const RowWalk& walk)
      : total_(total), length_(total.numel()), lanes_(walk.is_across() ? kLanes<T> : 1) {
    if (!total) return;
    if (walk.slabs() * lanes_ > 1)
      parts_ = Array({walk.slabs(), length_, lanes_}, total.dtype(), Device::cpu);
    const Array& sums = parts_ ? parts_ : total;
    data_ = sums.data<T>();
    std::fill_n(data_, sums.numel(), T{0});
  }

  // Its data is null if the sum is not wanted.
  Cursor<T> of(const RowBlock& block) const {
    return {data_ ? data_ + (block.slab * length_ + block.start) * lanes_ : nullptr, lanes_};
  }

  void finish() const {
    if (parts_)
      reduce_into(total_.reinterpret(total_.dtype(), {1, length_, 1}), parts_, Reduce::sum);
  }

 private:
  const Array& total_;
  int64_t length_;
  int64_t lanes_;
  Array parts_;
  T* data_ = nullptr;
};

// The sums of `x - pivot` and of its square, about 0 if there are no pivots. If there are, strips
// whose pivots are all 0 keep the sums that they have.
template <class Form, class T = typename Form::Value>
void sum_powers(const RowBlock& block, const T* pivots, T* sums, T* squares) {
  for_each_strip<Form>(block, block.even_share(), [&](const Strip<Form>& strip) TESSERA_BODY {
    const Vec<T> pivot = pivots ? strip.get(pivots) : splat<T>(0);
    if (pivots && hn::AllTrue(Tag<T>(), pivot == splat<T>(0))) return;
    const auto x = strip.input(0);
    const Sums<T> powers = strip.sum_and_dot([&](auto at) TESSERA_BODY {
      const Vec<T> deviation = at.read(x) - pivot;
      return Sums<T>{deviation, deviation};
    });
    strip.put_sum(powers.first, sums);
    strip.put_sum(powers.second, squares);
  });
}

// One pass about 0 loses at most two bits while the mean is small beside the deviations. The other
// rows take a second pass, about their mean.
template <class Form, class T = typename Form::Value>
void find_moments(const RowBlock& block, bool centers) {
  T* means = block.field<T>(1);
  T* squares = block.field<T>(2);
  T sums[kMaxBlockRows];
  const Vec<T> count = splat(static_cast<T>(block.length));
  const Vec<T> divisor = hn::Max(count, splat<T>(1));
  const Vec<T> zero = splat<T>(0);
  compute_per_row(block, block.field<T>(0), [&](auto) TESSERA_BODY { return count; });
  sum_powers<Form, T>(block, nullptr, sums, squares);

  bool needs_retry = false;
  compute_per_row(block, means, [&](auto at) TESSERA_BODY {
    if (!centers) return zero;
    const Vec<T> sum = at.read({sums});
    const Vec<T> mean = sum / divisor;
    const Vec<T> square = at.read({squares});
    const auto is_sound = hn::And(sum * mean <= square * splat<T>(0.75), hn::IsFinite(square));
    const auto retries = hn::AndNot(is_sound, hn::IsFinite(mean));
    needs_retry |= !hn::AllFalse(Tag<T>(), retries);
    return hn::IfThenElseZero(retries, mean);
  });
  if (!centers) return;
  if (needs_retry) sum_powers<Form>(block, means, sums, squares);

  compute_per_row(block, means, [&](auto at) TESSERA_BODY {
    const Vec<T> sum = at.read({sums});
    const Vec<T> drift = sum / divisor;
    at.write(max_or_second(zero, hn::NegMulAdd(sum, drift, at.read({squares}))), {squares});
    return at.read({means}) + drift;
  });
}

template <class T>
void find_scales(const RowBlock& block, const T* counts, const T* squares, double eps, T* scales) {
  compute_per_row(block, scales, [&](auto at) TESSERA_BODY {
    const Vec<T> variance = at.read({squares}) / at.read({counts});
    return splat<T>(1) / hn::Sqrt(variance + splat(static_cast<T>(eps)));
  });
}

template <class Form, class T = typename Form::Value>
void normalize_as(const kernels::Normalize& call, const RowWalk& walk) {
  const PerPosition<T> weights(call.weight, 1, walk.is_across());
  const PerPosition<T> biases(call.bias, 0, walk.is_across());
  walk.run([&](const RowBlock& block) HWY_ATTR {
    if (block.summarizes()) find_moments<Form>(block, call.centers);
    if (!block.finishes()) return;
    T scales[kMaxBlockRows];
    find_scales(block, block.field<T>(0), block.field<T>(2), call.eps, scales);
    const auto weight = weights.from(block.start), bias = biases.from(block.start);
    for_each_strip<Form>(block, block.even_share(), [&](const Strip<Form>& strip) TESSERA_BODY {
      const auto x = strip.input(0);
      const Vec<T> mean = strip.get(block.field<T>(1));
      const Vec<T> scale = strip.get(scales);
      strip.write([&](auto at) TESSERA_BODY {
        return hn::MulAdd((at.read(x) - mean) * scale, at.read(weight), at.read(bias));
      });
    });
  });
}

template <class Form, class T = typename Form::Value>
void sum_gradients(const RowBlock& block, Cursor<const T> weight, const T* scales) {
  for_each_strip<Form>(block, 0, [&](const Strip<Form>& strip) TESSERA_BODY {
    const auto x = strip.input(0), grad = strip.input(1);
    const Vec<T> mean = strip.get(block.given_field<T>(1));
    const Vec<T> scale = strip.get(scales);
    const Sums<T> sums = strip.sum_and_dot([&](auto at) TESSERA_BODY {
      return Sums<T>{at.read(grad) * at.read(weight), (at.read(x) - mean) * scale};
    });
    strip.put_sum(sums.first, block.field<T>(0));
    strip.put_sum(sums.second, block.field<T>(1));
  });
}

template <class Form, class T = typename Form::Value>
void finish_gradients(const RowBlock& block, Cursor<const T> weight, const T* scales, bool centers,
                      Cursor<T> weight_grad, Cursor<T> bias_grad) {
  T shifts[kMaxBlockRows];
  T slopes[kMaxBlockRows];
  const Cursor<const T> counts = {block.given_field<T>(0)};
  compute_per_row(block, shifts, [&](auto at) TESSERA_BODY {
    return centers ? at.read({block.field<T>(0)}) / at.read(counts) : splat<T>(0);
  });
  compute_per_row(block, slopes, [&](auto at) TESSERA_BODY {
    return at.read({block.field<T>(1)}) / at.read(counts);
  });
  for_each_strip<Form>(block, 4, [&](const Strip<Form>& strip) TESSERA_BODY {
    const auto x = strip.input(0), grad = strip.input(1);
    const Vec<T> mean = strip.get(block.given_field<T>(1));
    const Vec<T> scale = strip.get(scales), shift = strip.get(shifts), slope = strip.get(slopes);
    strip.write([&](auto at) TESSERA_BODY {
      const Vec<T> g = at.read(grad);
      const Vec<T> z = (at.read(x) - mean) * scale;
      if (weight_grad.data) at.add(g * z, weight_grad);
      if (bias_grad.data) at.add(g, bias_grad);
      return hn::NegMulAdd(z, slope, g * at.read(weight) - shift) * scale;
    });
  });
}

template <class Form, class T = typename Form::Value>
void normalize_backward_as(const kernels::NormalizeBackward& call, const RowWalk& walk) {
  const PerPosition<T> weights(call.weight, 1, walk.is_across());
  const Array unwanted;
  const bool finishes = call.phase != kernels::Phase::summarize;
  const ColumnSums<T> weight_grad(finishes ? call.weight_grad : unwanted, walk);
  const ColumnSums<T> bias_grad(finishes ? call.bias_grad : unwanted, walk);
  walk.run([&](const RowBlock& block) HWY_ATTR {
    T scales[kMaxBlockRows];
    find_scales(block, block.given_field<T>(0), block.given_field<T>(2), call.eps, scales);
    const auto weight = weights.from(block.start);
    if (block.summarizes()) sum_gradients<Form>(block, weight, scales);
    if (block.finishes()) {
      finish_gradients<Form>(block, weight, scales, call.centers, weight_grad.of(block),
                             bias_grad.of(block));
    }
  });
  weight_grad.finish();
  bias_grad.finish();
}

void normalize_rows(const kernels::Normalize& call) {
  const RowJob job = {.rows = call.rows,
                      .phase = call.phase,
                      .summary = call.summary,
                      .kind = kernels::Summary::moments,
                      .fields = 3,
                      .inputs = {call.input},
                      .output = call.output};
  const RowWalk walk(job);
  with_form(walk, [&]<class Form>(Form) { normalize_as<Form>(call, walk); });
}

// Whether moments that were found in f32 lost nothing to its range. Around a mean that is not tiny,
// any deviation has a square in range.
bool are_in_range(const Array& moments) {
  const int64_t rows = moments.size(1);
  const float* means = moments.data<float>() + rows;
  const float* squares = means + rows;
  for (int64_t row = 0; row < rows; row += kLanes<float>) {
    const int64_t count = std::min(kLanes<float>, rows - row);
    const auto mean = hn::Abs(load_first(means + row, count, 1.0F));
    const auto square = load_first(squares + row, count, 1.0F);
    const auto is_resolved = hn::Or(square > splat(0x1p-64F), mean > splat(0x1p-8F));
    if (!hn::AllTrue(Tag<float>(), hn::And(is_resolved, hn::IsFinite(mean + square)))) return false;
  }
  return true;
}

// An f64 summary of narrower elements is wanted for its range, which they seldom need.
void normalize(const kernels::Normalize& call) {
  const bool is_widened = call.summary.dtype() == f64 && call.input.dtype != f64;
  if (is_widened && call.phase == kernels::Phase::summarize) {
    const Array narrow({3, call.rows.count()}, f32, Device::cpu);
    normalize_rows({call.rows, call.phase, narrow, call.input, {}, {}, {}, call.eps, call.centers});
    if (are_in_range(narrow)) {
      return convert(call.summary.data(), f64, narrow.data(), f32, narrow.numel());
    }
  }
  normalize_rows(call);
}

void normalize_backward(const kernels::NormalizeBackward& call) {
  const RowJob job = {.rows = call.rows,
                      .phase = call.phase,
                      .summary = call.summary,
                      .kind = kernels::Summary::sums,
                      .fields = 2,
                      .inputs = {call.input, call.grad},
                      .output = call.output,
                      .given = &call.moments,
                      .accumulates = call.weight_grad || call.bias_grad};
  const RowWalk walk(job);
  with_form(walk, [&]<class Form>(Form) { normalize_backward_as<Form>(call, walk); });
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {
static const bool registered =
    kernels::normalize.implement(Device::cpu, TESSERA_BEST(normalize)) &&
    kernels::normalize_backward.implement(Device::cpu, TESSERA_BEST(normalize_backward));
}
#endif
