#include "src/cpu/attention_rows.h"

#define HWY_TARGET_INCLUDE "src/cpu/attention_rows.cpp"
#include "src/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

// The lanes of a vector at column `at` that lie before column `end`.
template <class T>
HWY_INLINE auto before(std::int64_t end, std::int64_t at) {
  return hn::FirstN(Tag<T>(), std::clamp<std::int64_t>(end - at, 0, kLanes<T>));
}

template <class T>
HWY_INLINE Vec<T> load_scores(const T* row, std::int64_t at, std::int64_t seen) {
  return hn::IfThenElse(before<T>(seen, at), load(row + at), splat(kHidden<T>));
}

// What to subtract from scores. A row that sees nothing must not meet -inf minus -inf.
template <class T>
HWY_INLINE Vec<T> shift_for(double largest) {
  return splat(largest == kHidden<double> ? T{0} : static_cast<T>(largest));
}

template <class T>
bool open_mask(const Block& mask, bool is_bool) {
  bool is_open = false;
  for (std::int64_t r = 0; r < mask.rows && (is_bool || !is_open); ++r) {
    T* row = mask.values.at<T>(r, 0);
    for (std::int64_t i = 0; i < mask.columns; i += kLanes<T>) {
      if (is_bool) {
        store(hn::IfThenElseZero(load(row + i) == splat<T>(0), splat(kHidden<T>)), row + i);
      }
      is_open |= !hn::AllTrue(Tag<T>(), load_scores(row, i, mask.columns) == splat(kHidden<T>));
    }
  }
  return is_open;
}

template <class T>
void exponentiate(const Scores& scores, double* maxima, double* sums, double* decays) {
  // Two passes over the rows keep their chains of dependent steps short.
  for (std::int64_t r = 0; r < scores.rows; ++r) {
    const T* row = scores.values.at<T>(r, 0);
    const std::int64_t seen = std::min(scores.visible + r, scores.columns);
    Vec<T> largest = splat(static_cast<T>(maxima[r]));
    for (std::int64_t i = 0; i < seen; i += kLanes<T>) {
      largest = max_or_second(load_scores(row, i, seen), largest);
    }
    const double maximum = hn::GetLane(hn::MaxOfLanes(Tag<T>(), largest));
    decays[r] = maxima[r] == kHidden<double> ? 1 : std::exp(maxima[r] - maximum);
    maxima[r] = maximum;
  }
  for (std::int64_t r = 0; r < scores.rows; ++r) {
    T* row = scores.values.at<T>(r, 0);
    const std::int64_t seen = std::min(scores.visible + r, scores.columns);
    const Vec<T> shift = shift_for<T>(maxima[r]);
    Vec<T> sum = splat<T>(0);
    for (std::int64_t i = 0; i < scores.columns; i += kLanes<T>) {
      const Vec<T> weights = exp_bounded(load_scores(row, i, seen) - shift);
      store(weights, row + i);
      sum += weights;
    }
    sums[r] = sums[r] * decays[r] + sum_of_lanes(sum);
  }
}

template <class T>
void differentiate(const Scores& scores, const Matrix& gradients, const double* log_sums,
                   const double* means) {
  for (std::int64_t r = 0; r < scores.rows; ++r) {
    T* row = scores.values.at<T>(r, 0);
    T* gradient = gradients.at<T>(r, 0);
    const std::int64_t seen = std::min(scores.visible + r, scores.columns);
    const Vec<T> shift = shift_for<T>(log_sums[r]);
    const Vec<T> mean = splat(static_cast<T>(means[r]));
    for (std::int64_t i = 0; i < scores.columns; i += kLanes<T>) {
      const Vec<T> weights = exp_bounded(load_scores(row, i, seen) - shift);
      store(weights, row + i);
      store(hn::IfThenElseZero(before<T>(seen, i), weights * (load(gradient + i) - mean)),
            gradient + i);
    }
  }
}

template <class T>
void scale_rows(const Block& block, const double* factors) {
  for (std::int64_t r = 0; r < block.rows; ++r) {
    T* row = block.values.at<T>(r, 0);
    const Vec<T> factor = splat(static_cast<T>(factors[r]));
    for (std::int64_t i = 0; i < block.columns; i += kLanes<T>) {
      store(load(row + i) * factor, row + i);
    }
  }
}

template <class T>
void dot_rows(double* dots, const Block& a, const Matrix& b) {
  for (std::int64_t r = 0; r < a.rows; ++r) {
    const T* x = a.values.at<T>(r, 0);
    const T* y = b.at<T>(r, 0);
    Vec<T> sum = splat<T>(0);
    for (std::int64_t i = 0; i < a.columns; i += kLanes<T>) {
      sum += hn::IfThenElseZero(before<T>(a.columns, i), load(x + i) * load(y + i));
    }
    dots[r] = sum_of_lanes(sum);
  }
}

template <class T>
AttentionRows rows_of() {
  return {open_mask<T>, exponentiate<T>, differentiate<T>, scale_rows<T>, dot_rows<T>};
}

AttentionRows rows_for(DType dtype) { return dtype == f64 ? rows_of<double>() : rows_of<float>(); }

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

const AttentionRows& attention_rows(DType dtype) {
  static const AttentionRows rows[] = {TESSERA_BEST(rows_for)(f32), TESSERA_BEST(rows_for)(f64)};
  return rows[dtype == f64 ? 1 : 0];
}

}  // namespace tessera::cpu
#endif
