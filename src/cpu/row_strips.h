// Vector loops over a `RowBlock` that read the same whether the lanes run along one row or across
// several. Include it as `simd.h` describes.

#include "src/cpu/row_blocks.h"
#include "src/cpu/simd_math.h"

// A guard that opens again for each instruction set.
#if defined(TESSERA_CPU_ROW_STRIPS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_CPU_ROW_STRIPS_H
#undef TESSERA_CPU_ROW_STRIPS_H
#else
#define TESSERA_CPU_ROW_STRIPS_H
#endif

// Follows the parameters of the body of a loop.
#undef TESSERA_BODY
#define TESSERA_BODY HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

// The vector for position `p` starts at `data + p * step`.
template <class T>
struct Cursor {
  T* data;
  std::int64_t step = 1;
};

// Where a loop's body stands: at a whole vector, or at one with only its first `count` lanes.
template <class T, bool kIsWhole>
struct Spot {
  HWY_INLINE Vec<T> read(Cursor<const T> from, T filler = 0) const {
    const T* first = from.data + position * from.step;
    return kIsWhole ? load(first) : load_first(first, count, filler);
  }
  HWY_INLINE void write(Vec<T> v, Cursor<T> to) const {
    T* first = to.data + position * to.step;
    kIsWhole ? store(v, first) : store_first(v, first, count);
  }
  HWY_INLINE void add(Vec<T> v, Cursor<T> to) const { write(read({to.data, to.step}) + v, to); }
  // Zeros in the lanes that do not count.
  HWY_INLINE Vec<T> only(Vec<T> v) const {
    return kIsWhole ? v : hn::IfThenElseZero(hn::FirstN(Tag<T>(), count), v);
  }
  HWY_INLINE void prefetch(Cursor<const std::byte> ahead) const {
    __builtin_prefetch(ahead.data + position * ahead.step, 0, 2);
  }

  std::int64_t position;
  std::int64_t count = kLanes<T>;
};

// Two sums that one loop keeps.
template <class T>
struct Sums {
  Vec<T> first;
  Vec<T> second;
};

// One row of a block, or, if the block lies across, as many rows as a vector has lanes.
template <class T>
class Strip {
 public:
  HWY_INLINE Strip(const RowBlock& block, std::int64_t row)
      : block_(block),
        row_(row),
        length_(block.length),
        is_across_(block.is_across),
        advance_(block.is_across ? 1 : kLanes<T>) {}

  HWY_INLINE Cursor<T> in_tile(const RowBlock::Tile& tile) const {
    T* data = static_cast<T*>(tile.data);
    return is_across_ ? Cursor<T>{data + row_, tile.pitch} : Cursor<T>{data + row_ * tile.pitch};
  }
  HWY_INLINE Cursor<const T> input(int slot) const {
    const Cursor<T> cursor = in_tile(block_.inputs[slot]);
    return {cursor.data, cursor.step};
  }
  HWY_INLINE Cursor<const std::byte> ahead(int slot) const {
    const RowBlock::Ahead& next = block_.ahead[slot];
    return {next.data + row_ * next.row_bytes, next.element_bytes};
  }

  // Each lane's entry of `per_row`, which has one for each row of the block.
  HWY_INLINE Vec<T> get(const T* per_row) const {
    return is_across_ ? load(per_row + row_) : splat(per_row[row_]);
  }
  // These combine the lanes that belong to one row.
  HWY_INLINE void put_sum(Vec<T> v, T* per_row) const {
    if (is_across_) return store(v, per_row + row_);
    per_row[row_] = sum_of_lanes(v);
  }
  HWY_INLINE void put_max(Vec<T> v, T* per_row) const {
    if (is_across_) return store(v, per_row + row_);
    per_row[row_] = hn::GetLane(hn::MaxOfLanes(Tag<T>(), v));
  }

  // Runs `total = step(total, spot)` at every position, in four chains that `join` combines.
  template <class Total, class Step, class Join>
  HWY_INLINE Total fold(Total identity, const Step& step, const Join& join) const {
    Total a = identity;
    std::int64_t p = 0;
    if (length_ >= 4 * advance_) {
      Total b = identity, c = identity, d = identity;
      for (; p + 4 * advance_ <= length_; p += 4 * advance_) {
        a = step(a, Whole{p});
        b = step(b, Whole{p + advance_});
        c = step(c, Whole{p + 2 * advance_});
        d = step(d, Whole{p + 3 * advance_});
      }
      a = join(join(a, b), join(c, d));
    }
    for (; p + advance_ <= length_; p += advance_) a = step(a, Whole{p});
    return p < length_ ? step(a, Part{p, length_ - p}) : a;
  }

  // The lane-wise sum of `term(spot)`.
  template <class Term>
  HWY_INLINE Vec<T> sum(const Term& term) const {
    return fold(
        splat<T>(0), [&](Vec<T> sum, auto at) TESSERA_BODY { return sum + at.only(term(at)); },
        [](Vec<T> a, Vec<T> b) TESSERA_BODY { return a + b; });
  }

  // The lane-wise sums of `u` and of `u * v`, where `terms(spot)` gives `u` and `v`.
  template <class Terms>
  HWY_INLINE Sums<T> sum_and_dot(const Terms& terms) const {
    return fold(
        Sums<T>{splat<T>(0), splat<T>(0)},
        [&](Sums<T> sums, auto at) TESSERA_BODY {
          const Sums<T> term = terms(at);
          const Vec<T> u = at.only(term.first);
          return Sums<T>{sums.first + u, hn::MulAdd(u, at.only(term.second), sums.second)};
        },
        [](Sums<T> a, Sums<T> b) TESSERA_BODY {
          return Sums<T>{a.first + b.first, a.second + b.second};
        });
  }

  // Writes `value(spot)` to the output at every position.
  template <class Value>
  HWY_INLINE void write(const Value& value) const {
    const Cursor<T> out = in_tile(block_.output);
    std::int64_t p = 0;
    if (block_.streams) {
      p = -reinterpret_cast<std::uintptr_t>(out.data) / sizeof(T) % kLanes<T>;
      if (p > 0) Part{0, p}.write(value(Part{0, p}), out);
      for (; p + kLanes<T> <= length_; p += kLanes<T>) stream(value(Whole{p}), out.data + p);
    } else {
      for (; p + advance_ <= length_; p += advance_) Whole{p}.write(value(Whole{p}), out);
    }
    if (p < length_) Part{p, length_ - p}.write(value(Part{p, length_ - p}), out);
  }

 private:
  using Whole = Spot<T, true>;
  using Part = Spot<T, false>;

  const RowBlock& block_;
  std::int64_t row_;
  std::int64_t length_;
  bool is_across_;
  std::int64_t advance_;
};

template <class T, class Body>
HWY_INLINE void for_each_strip(const RowBlock& block, const Body& body) {
  const std::int64_t rows_each = block.is_across ? kLanes<T> : 1;
  for (std::int64_t row = 0; row < block.rows; row += rows_each) body(Strip<T>(block, row));
}

// Sets each row's entry of `per_row` to `value(spot)`, a vector of rows at a time, and pads it with
// zeros.
template <class T, class Value>
HWY_INLINE void compute_per_row(const RowBlock& block, T* per_row, const Value& value) {
  for (std::int64_t row = 0; row < block.rows; row += kLanes<T>) {
    const Spot<T, false> at = {row, std::min(kLanes<T>, block.rows - row)};
    store(at.only(value(at)), per_row + row);
  }
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
