#include "src/cpu/combiners.h"

#define HWY_TARGET_INCLUDE "src/cpu/combiners.cpp"
#include "src/cpu/scalar_math.h"
#include "src/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Bools are bytes, and their combiners are `max` and `min`.
template <class T, Reduce kReduce>
struct Combination {
  using Limits = std::numeric_limits<T>;
  static constexpr T kHighest = Limits::has_infinity ? Limits::infinity()
                                : Limits::is_signed  ? Limits::max()
                                                     : 1;
  static constexpr T kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  static constexpr T kIdentity = kReduce == Reduce::sum    ? 0
                                 : kReduce == Reduce::prod ? 1
                                 : kReduce == Reduce::max  ? kLowest
                                                           : kHighest;

  template <class V>
  static HWY_INLINE V of(V a, V b) {
    if constexpr (kReduce == Reduce::sum) {
      return a + b;
    } else if constexpr (kReduce == Reduce::max) {
      return maximum(a, b);
    } else if constexpr (kReduce == Reduce::min) {
      return minimum(a, b);
    } else if constexpr (std::is_floating_point_v<T>) {
      return a * b;
    } else {
      const hn::DFromV<V> tag;
      T left[kLanes<T>];
      T right[kLanes<T>];
      hn::StoreU(a, tag, left);
      hn::StoreU(b, tag, right);
      for (std::size_t i = 0; i < hn::Lanes(tag); ++i)
        left[i] = scalar::multiply(left[i], right[i]);
      return hn::LoadU(tag, left);
    }
  }

  // Halves the vector until one lane is left.
  template <class D>
  static HWY_INLINE auto of_lanes([[maybe_unused]] D tag, hn::Vec<D> v) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (hn::MaxLanes(D()) > 1) {
      const hn::Half<D> half;
      return of_lanes(half, of(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
    } else
#endif
    {
      return v;
    }
  }

  static void clear(void* totals, int64_t count) {
    T* out = static_cast<T*>(totals);
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(splat(kIdentity), out + i);
    if (i < count) store_first(splat(kIdentity), out + i, count - i);
  }

  static void across(void* totals, const void* values, int64_t count) {
    T* out = static_cast<T*>(totals);
    const T* in = static_cast<const T*>(values);
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(of(load(out + i), load(in + i)), out + i);
    if (const int64_t rest = count - i; rest > 0) {
      store_first(of(load_first(out + i, rest), load_first(in + i, rest)), out + i, rest);
    }
  }

  static HWY_INLINE Vec<T> of_run(const T* in, int64_t count) {
    constexpr int64_t kWidth = kLanes<T>;
    Vec<T> total = splat(kIdentity);
    int64_t i = 0;
    // Four chains hide the latency, and none is long enough to gather much rounding error.
    while (i + 4 * kWidth <= count) {
      const int64_t end = std::min(count, i + 256 * kWidth);
      Vec<T> a = load(in + i);
      Vec<T> b = load(in + i + kWidth);
      Vec<T> c = load(in + i + 2 * kWidth);
      Vec<T> d = load(in + i + 3 * kWidth);
      for (i += 4 * kWidth; i + 4 * kWidth <= end; i += 4 * kWidth) {
        a = of(a, load(in + i));
        b = of(b, load(in + i + kWidth));
        c = of(c, load(in + i + 2 * kWidth));
        d = of(d, load(in + i + 3 * kWidth));
      }
      total = of(total, of(of(a, b), of(c, d)));
    }
    for (; i + kWidth <= count; i += kWidth) total = of(total, load(in + i));
    return i < count ? of(total, load_first(in + i, count - i, kIdentity)) : total;
  }

  static void along(void* totals, const void* values, Extent extent) {
    const hn::CappedTag<T, 1> one;
    T* out = static_cast<T*>(totals);
    const T* in = static_cast<const T*>(values);
    // Without masked loads, part of a vector is slower than its elements one by one.
    const bool is_short = extent.columns <= (HWY_TARGET == HWY_AVX3 ? 4 : kLanes<T> - 1);
    for (int64_t row = 0; row < extent.rows; ++row, in += extent.columns) {
      auto total = hn::LoadU(one, out + row);
      if (is_short) {
        for (int64_t i = 0; i < extent.columns; ++i) total = of(total, hn::LoadU(one, in + i));
      } else {
        total = of(total, of_lanes(Tag<T>(), of_run(in, extent.columns)));
      }
      hn::StoreU(total, one, out + row);
    }
  }

  static Combiner combiner() { return {clear, across, along}; }
};

template <class T>
Combiner numeric_combiner(Reduce reduce) {
  switch (reduce) {
    case Reduce::prod:
      return Combination<T, Reduce::prod>::combiner();
    case Reduce::max:
      return Combination<T, Reduce::max>::combiner();
    case Reduce::min:
      return Combination<T, Reduce::min>::combiner();
    default:
      return Combination<T, Reduce::sum>::combiner();
  }
}

Combiner combiner_for(Reduce reduce, DType type) {
  if (type == f32) return numeric_combiner<float>(reduce);
  if (type == f64) return numeric_combiner<double>(reduce);
  if (type == i64) return numeric_combiner<int64_t>(reduce);
  return reduce == Reduce::all || reduce == Reduce::min || reduce == Reduce::prod
             ? Combination<std::uint8_t, Reduce::min>::combiner()
             : Combination<std::uint8_t, Reduce::max>::combiner();
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

static const auto best_combiner_for = TESSERA_BEST(combiner_for);

Combiner combiner_for(Reduce reduce, DType type) { return best_combiner_for(reduce, type); }

}  // namespace tessera::cpu
#endif
