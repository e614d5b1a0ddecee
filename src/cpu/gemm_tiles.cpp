#include "src/cpu/gemm_tiles.h"

#define HWY_TARGET_INCLUDE "src/cpu/gemm_tiles.cpp"
#include "src/cpu/runs.h"
#include "src/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

// With `kTileRows`, the sums fill three quarters of the registers.
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
// Requests in a burst would stall the arithmetic that they are meant to hide behind.
constexpr std::int64_t kStepsPerFetch = 16;
constexpr int kShallowDepth = 8;

// Reads only the lanes that are wanted, and gives zeros for the others.
template <class T, class Mask>
HWY_INLINE Vec<T> load_where(Mask wanted, const T* from) {
  return hn::MaskedLoad(wanted, Tag<T>(), from);
}

// The tile of c that starts at row `first`. Rows past the end repeat the last, and are not stored.
// Unless it `kIsWhole`, its last vector is masked.
template <class T, int kRows, int kVectors, bool kIsWhole>
HWY_NOINLINE void multiply_tile(const Product& p, std::int64_t first, Lookahead& next) {
  const std::int64_t rows = std::min<std::int64_t>(kRows, p.m - first);
  const std::int64_t tail = p.n - (kVectors - 1) * kLanes<T>;
  const auto in_tail = hn::FirstN(Tag<T>(), tail);
  const auto load_vector = [&](const T* row, int v) HWY_ATTR {
    return kIsWhole || v + 1 < kVectors ? load(row + v * kLanes<T>)
                                        : load_where(in_tail, row + v * kLanes<T>);
  };

  const std::int64_t c_stride = p.c.row_stride;
  T* c = reinterpret_cast<T*>(p.c.data) + first * c_stride;
  const T* a[kRows];
  Vec<T> sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    const std::int64_t row = std::min<std::int64_t>(r, rows - 1);
    a[r] = reinterpret_cast<const T*>(p.a.data) + (first + row) * p.a.row_stride;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat<T>(0);
      __builtin_prefetch(c + row * c_stride + v * kLanes<T>, 1);
    }
  }

  const T* b = reinterpret_cast<const T*>(p.b.data);
  const std::int64_t a_step = p.a.column_stride;
  const std::int64_t b_step = p.b.row_stride;
  for (std::int64_t left = p.k, at = 0; left > 0;) {
    std::int64_t stop = 0;
    if (next.runs > 0) {
      next.fetch();
      stop = std::max<std::int64_t>(left - kStepsPerFetch, 0);
    }
    for (; left > stop; --left, at += a_step, b += b_step) {
      Vec<T> row[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) row[v] = load_vector(b, v);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const Vec<T> factor = splat(a[r][at]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
      }
    }
  }

  const Vec<T> alpha = splat(static_cast<T>(p.alpha));
  const Vec<T> beta = splat(static_cast<T>(p.beta));
  const T* addend = reinterpret_cast<const T*>(p.addend.data);
  const std::int64_t addend_stride = p.addend.row_stride;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Vec<T> value = alpha * sums[r][v];
      if (addend != nullptr) {
        value = hn::MulAdd(beta, load_vector(addend + (first + r) * addend_stride, v), value);
      }
      T* to = c + r * c_stride + v * kLanes<T>;
      kIsWhole || v + 1 < kVectors || tail == kLanes<T> ? store(value, to)
                                                        : store_first(value, to, tail);
    }
  }
}

template <class T, int kVectors, bool kIsWhole>
void multiply_tiles(const Product& p, Lookahead& next) {
  for (std::int64_t first = 0; first < p.m; first += kTileRows) {
    if (next.runs == 0 && next.then != nullptr) next = *next.then;
    const std::int64_t rows = p.m - first;
    if (rows > 4) {
      multiply_tile<T, kTileRows, kVectors, kIsWhole>(p, first, next);
    } else if (rows > 2) {
      multiply_tile<T, 4, kVectors, kIsWhole>(p, first, next);
    } else {
      multiply_tile<T, 2, kVectors, kIsWhole>(p, first, next);
    }
  }
}

// A `b` of one vector's width and at most `kDepth` rows stays in the registers, and the rows of `a`
// pass it with no tile to set up. The bits are a tile's.
template <class T, int kDepth = kShallowDepth>
void multiply_shallow(const Product& p) {
  if constexpr (kDepth > 1) {
    if (p.k < kDepth) return multiply_shallow<T, kDepth - 1>(p);
  }
  const Product own = p;  // No store can change it.
  const auto wanted = hn::FirstN(Tag<T>(), own.n);
  Vec<T> b[kDepth];
#pragma GCC unroll 8
  for (int i = 0; i < kDepth; ++i)
    b[i] = load_where(wanted, reinterpret_cast<const T*>(own.b.data) + i * own.b.row_stride);
  const Vec<T> alpha = splat(static_cast<T>(own.alpha));
  const Vec<T> beta = splat(static_cast<T>(own.beta));
  const T* a = reinterpret_cast<const T*>(own.a.data);
  const T* addend = reinterpret_cast<const T*>(own.addend.data);
  T* c = reinterpret_cast<T*>(own.c.data);
  for (std::int64_t row = 0; row < own.m; ++row, a += own.a.row_stride, c += own.c.row_stride) {
    Vec<T> sum = splat<T>(0);
#pragma GCC unroll 8
    for (int i = 0; i < kDepth; ++i) sum = hn::MulAdd(splat(a[i * own.a.column_stride]), b[i], sum);
    sum = alpha * sum;
    if (addend != nullptr)
      sum = hn::MulAdd(beta, load_where(wanted, addend + row * own.addend.row_stride), sum);
    if (own.n == 1) {
      *c = hn::GetLane(sum);
    } else {
      own.n == kLanes<T> ? store(sum, c) : store_first(sum, c, own.n);
    }
  }
}

template <class T, int kVectors = kTileVectors>
void multiply_panel(const Product& p, Lookahead next) {
  if constexpr (kVectors > 1) {
    if (p.n <= (kVectors - 1) * kLanes<T>) return multiply_panel<T, kVectors - 1>(p, next);
  } else if (p.k > 0 && p.k <= kShallowDepth) {
    return multiply_shallow<T>(p);
  }
  if (p.n == kTileVectors * kLanes<T>) return multiply_tiles<T, kTileVectors, true>(p, next);
  multiply_tiles<T, kVectors, false>(p, next);
}

template <class T, DType kStored>
HWY_INLINE Vec<T> load_stored(const std::byte* run, std::int64_t at) {
  const auto* halves = reinterpret_cast<const std::uint16_t*>(run);
  if constexpr (kStored == bf16) {
    return load_bf16(halves + at);
  } else if constexpr (kStored == f16) {
    return load_f16(halves + at);
  } else {
    return load(reinterpret_cast<const T*>(run) + at);
  }
}

// Each element is one dot product. Several columns of `b` stream at once, and every row of `a`
// meets them while they are in the cache.
template <class T, DType kStored>
void take_dots(const Product& p) {
  constexpr int kColumns = 8;
  // The last vector ends with the run, so it repeats some lanes of the one before it.
  const std::int64_t last = p.k - kLanes<T>;
  const auto repeated = hn::FirstN(Tag<T>(), (kLanes<T> - p.k % kLanes<T>) % kLanes<T>);
  for (std::int64_t first = 0; first < p.n; first += kColumns) {
    const std::byte* b[kColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) b[j] = p.b.at(0, std::min(first + j, p.n - 1));
    for (std::int64_t row = 0; row < p.m; ++row) {
      const T* a = p.a.at<T>(row, 0);
      Vec<T> sums[kColumns];
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) sums[j] = splat<T>(0);
      for (std::int64_t i = 0; i < last; i += kLanes<T>) {
        const Vec<T> factor = load(a + i);
#pragma GCC unroll 8
        for (int j = 0; j < kColumns; ++j) {
          sums[j] = hn::MulAdd(factor, load_stored<T, kStored>(b[j], i), sums[j]);
        }
      }
      T dots[kColumns];
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        const Vec<T> terms = load(a + last) * load_stored<T, kStored>(b[j], last);
        dots[j] = sum_of_lanes(sums[j] + hn::IfThenZeroElse(repeated, terms));
      }
      for (std::int64_t column = first; column < std::min(first + kColumns, p.n); ++column) {
        T value = static_cast<T>(p.alpha) * dots[column - first];
        if (p.addend.data) value += static_cast<T>(p.beta) * *p.addend.at<T>(row, column);
        *p.c.at<T>(row, column) = value;
      }
    }
  }
}

template <class T>
void multiply_by_dots(const Product& p) {
  if constexpr (std::is_same_v<T, float>) {
    if (p.b.dtype == bf16) return take_dots<T, bf16>(p);
    if (p.b.dtype == f16) return take_dots<T, f16>(p);
  }
  take_dots<T, dtype_of<T>()>(p);
}

// Each round sorts the even lanes of two vectors from the odd ones, which moves one bit of an
// element's column into its row.
template <class T>
HWY_INLINE void transpose([[maybe_unused]] Vec<T> (&square)[kLanes<T>]) {
#if HWY_TARGET != HWY_SCALAR
  constexpr int kHalf = kLanes<T> / 2;
#pragma GCC unroll 4
  for (int round = 0; round < std::bit_width(unsigned{kHalf}); ++round) {
    Vec<T> sorted[kLanes<T>];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      sorted[i] = hn::ConcatEven(Tag<T>(), square[2 * i + 1], square[2 * i]);
      sorted[kHalf + i] = hn::ConcatOdd(Tag<T>(), square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) square[i] = sorted[i];
  }
#endif
}

template <class T>
void pack_columns(const Matrix& to, const Matrix& from, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kSide = kLanes<T>;
  constexpr std::int64_t kRun = 512;
  T converted[kSide][kRun];
  const std::int64_t stride = to.row_stride;
  for (std::int64_t top = 0; top < rows; top += kRun) {
    const std::int64_t height = std::min(kRun, rows - top);
    for (std::int64_t left = 0; left < columns; left += kSide) {
      const std::int64_t width = std::min(kSide, columns - left);
      const T* runs[kSide];
      for (std::int64_t j = 0; j < kSide; ++j) {
        runs[j] = j < width ? view_run(converted[j], from.at(top, left + j), from.dtype, 1, height)
                            : runs[0];
      }
      T* out = to.at<T>(top, left);
      for (std::int64_t i = 0; i < height; i += kSide) {
        const auto wanted = hn::FirstN(Tag<T>(), std::min(kSide, height - i));
        Vec<T> square[kSide];
#pragma GCC unroll 16
        for (int j = 0; j < kSide; ++j) square[j] = load_where(wanted, runs[j] + i);
#pragma GCC unroll 16
        for (int j = 0; j < kSide; ++j) __builtin_prefetch(runs[j] + i + 2 * kSide);
        transpose<T>(square);
#pragma GCC unroll 16
        for (int j = 0; j < kSide; ++j) {
          if (i + j >= height) break;
          T* row = out + (i + j) * stride;
          width == kSide ? store(square[j], row) : store_first(square[j], row, width);
        }
      }
    }
  }
}

template <class T>
void pack(const Matrix& to, const Matrix& from, std::int64_t rows, std::int64_t columns) {
  if (from.row_stride == 1 && from.column_stride != 1) {
    return pack_columns<T>(to, from, rows, columns);
  }
  const bool is_plain_copy = from.dtype == to.dtype && from.column_stride == 1;
  const std::int64_t whole = columns - columns % kLanes<T>;
  const auto in_tail = hn::FirstN(Tag<T>(), columns - whole);
  T* out = to.at<T>(0, 0);
  const std::byte* in = from.data;
  const std::int64_t in_step = from.row_stride * size_of(from.dtype);
  for (std::int64_t row = 0; row < rows; ++row, out += to.row_stride, in += in_step) {
    if (!is_plain_copy) {
      read_run(out, in, from.dtype, from.column_stride, columns);
      continue;
    }
    const T* run = reinterpret_cast<const T*>(in);
    for (std::int64_t i = 0; i < whole; i += kLanes<T>) store(load(run + i), out + i);
    if (whole < columns)
      store_first(load_where(in_tail, run + whole), out + whole, columns - whole);
  }
}

template <class T>
GemmTiles tiles_of() {
  return {kTileVectors * kLanes<T>, multiply_panel<T>, multiply_by_dots<T>, pack<T>};
}

GemmTiles tiles_for(DType dtype) { return dtype == f64 ? tiles_of<double>() : tiles_of<float>(); }

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

const GemmTiles& gemm_tiles(DType dtype) {
  static const GemmTiles tiles[] = {TESSERA_BEST(tiles_for)(f32), TESSERA_BEST(tiles_for)(f64)};
  return tiles[dtype == f64 ? 1 : 0];
}

}  // namespace tessera::cpu
#endif
