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

// How a kernel is built: what it computes in, what its tiles hold, and whether they may lie across.
// The forms that cannot have far less to work out for each row.
template <class T, class StoredAs, bool kIsGeneral>
struct Form {
  using Value = T;
  using Stored = StoredAs;
  static constexpr bool kMayLieAcross = kIsGeneral;
  static HWY_INLINE bool is_across(const RowBlock& block) {
    return kMayLieAcross && block.is_across;
  }
};

// Calls `run(form)` with the one that suits the walk's blocks.
template <class Run>
void with_form(const RowWalk& walk, const Run& run) {
  if (walk.compute_dtype() == f64) return run(Form<double, double, true>());
  if (walk.tile_dtype() == bf16) return run(Form<float, std::uint16_t, false>());
  if (walk.is_across()) return run(Form<float, float, true>());
  run(Form<float, float, HWY_TARGET == HWY_SCALAR>());
}

// The vector for position `p` starts at `data + p * step`. 16-bit words stand for bf16.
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
  HWY_INLINE Vec<float> read(Cursor<const std::uint16_t> from, float filler = 0) const {
    if (kIsWhole) return load_bf16(from.data + position);
    std::uint16_t halves[kLanes<std::uint16_t>];
    store(load_first(from.data + position, count,
                     static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(filler) >> 16)),
          halves);
    return load_bf16(halves);
  }
  // Only whole vectors are streamed.
  HWY_INLINE void write(Vec<T> v, Cursor<T> to, bool streams = false) const {
    T* first = to.data + position * to.step;
    !kIsWhole ? store_first(v, first, count) : streams ? stream(v, first) : store(v, first);
  }
  HWY_INLINE void write(Vec<float> v, Cursor<std::uint16_t> to, bool streams = false) const {
    const hn::Rebind<std::uint16_t, Tag<float>> tag;
    std::uint16_t* first = to.data + position;
    const auto halves = round_to_bf16(v);
    if (!kIsWhole) return hn::BlendedStore(halves, hn::FirstN(tag, count), tag, first);
    streams ? hn::Stream(halves, tag, first) : hn::StoreU(halves, tag, first);
  }
  HWY_INLINE void add(Vec<T> v, Cursor<T> to) const { write(read({to.data, to.step}) + v, to); }
  // Zeros in the lanes that do not count.
  HWY_INLINE Vec<T> only(Vec<T> v) const {
    return kIsWhole ? v : hn::IfThenElseZero(hn::FirstN(Tag<T>(), count), v);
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

// Positions [begin, end) of one row of a block, or, if the block lies across, of as many rows as a
// vector has lanes.
template <class Form>
class Strip {
 public:
  using T = typename Form::Value;
  using Stored = typename Form::Stored;

  HWY_INLINE Strip(const RowBlock& block, std::int64_t row, std::int64_t begin, std::int64_t end,
                   int share)
      : block_(block),
        ahead_(share > 0 ? block.ahead : nullptr),
        share_(share),
        row_(row),
        begin_(begin),
        end_(end),
        is_across_(Form::is_across(block)),
        advance_(is_across_ ? 1 : kLanes<T>) {}

  HWY_INLINE Cursor<const Stored> input(int slot) const {
    return in_tile<const Stored>(block_.inputs[slot]);
  }
  // Null if the walk has none.
  HWY_INLINE Cursor<T> spare() const {
    return block_.spare.data != nullptr ? in_tile<T>(block_.spare) : Cursor<T>{nullptr, 1};
  }

  // Each lane's entry of `per_row`, which has one for each row of the block.
  HWY_INLINE Vec<T> get(const T* per_row) const {
    return is_across_ ? load(per_row + row_) : splat(per_row[row_]);
  }
  // These combine the lanes and the strips that belong to one row.
  HWY_INLINE void put_sum(Vec<T> v, T* per_row) const {
    if (is_across_) return store(begin_ == 0 ? v : v + get(per_row), per_row + row_);
    per_row[row_] = sum_of_lanes(v) + (begin_ == 0 ? 0 : per_row[row_]);
  }
  HWY_INLINE void put_max(Vec<T> v, T* per_row) const {
    if (begin_ != 0) v = hn::Max(v, get(per_row));
    if (is_across_) return store(v, per_row + row_);
    per_row[row_] = hn::GetLane(hn::MaxOfLanes(Tag<T>(), v));
  }

  // Runs `total = step(total, spot)` at every position, in four chains that `join` combines.
  template <class Total, class Step, class Join>
  HWY_INLINE Total fold(Total identity, const Step& step, const Join& join) const {
    Total a = identity, b = identity, c = identity, d = identity;
    std::int64_t p = begin_;
    for (std::int64_t stop = begin_; stop < end_;) {
      stop = start_round(stop);
      for (; p + 4 * advance_ <= stop; p += 4 * advance_) {
        a = step(a, Whole{p});
        b = step(b, Whole{p + advance_});
        c = step(c, Whole{p + 2 * advance_});
        d = step(d, Whole{p + 3 * advance_});
      }
    }
    a = join(join(a, b), join(c, d));
    for (; p + advance_ <= end_; p += advance_) a = step(a, Whole{p});
    return p < end_ ? step(a, Part{p, end_ - p}) : a;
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

  // How many outputs of a strip along a row come before the first that starts a cache line.
  HWY_INLINE std::int64_t unaligned_outputs() const {
    const Stored* first = in_tile<Stored>(block_.output).data + begin_;
    return -reinterpret_cast<std::uintptr_t>(first) % kCacheLineBytes / sizeof(Stored);
  }

  // Writes `value(spot)` to the output at every position.
  template <class Value>
  HWY_INLINE void write(const Value& value) const {
    const Cursor<Stored> out = in_tile<Stored>(block_.output);
    const bool streams = block_.streams;
    std::int64_t p = begin_;
    if (streams && !is_across_) {
      const Part head = {p, std::min(unaligned_outputs() % kLanes<T>, end_ - p)};
      if (head.count > 0) head.write(value(head), out);
      p += head.count;
    }
    for (std::int64_t stop = begin_; stop < end_;) {
      stop = start_round(stop);
      for (; p + advance_ <= stop; p += advance_) Whole{p}.write(value(Whole{p}), out, streams);
    }
    if (p < end_) Part{p, end_ - p}.write(value(Part{p, end_ - p}), out);
  }

 private:
  using Whole = Spot<T, true>;
  using Part = Spot<T, false>;

  template <class Element>
  HWY_INLINE Cursor<Element> in_tile(const RowBlock::Tile& tile) const {
    auto* data = static_cast<Element*>(tile.data);
    return {data + row_ * (is_across_ ? 1 : tile.pitch), is_across_ ? tile.pitch : 1};
  }

  // Fetches the share of the next block that goes with the next few vectors, and returns where they
  // end.
  HWY_INLINE std::int64_t start_round(std::int64_t from) const {
    constexpr std::int64_t kRound = 256;
    if (ahead_ == nullptr) return end_;
    const std::int64_t elements_each = is_across_ ? kLanes<T> : 1;
    const std::int64_t count = std::min(is_across_ ? kRound / kLanes<T> : kRound, end_ - from);
    const std::int64_t elements = (count * elements_each * share_ + 3) / 4;
    for (Lookahead& input : *ahead_) input.advance(elements);
    return from + count;
  }

  const RowBlock& block_;
  std::array<Lookahead, 2>* ahead_;
  int share_;
  std::int64_t row_;
  std::int64_t begin_;
  std::int64_t end_;
  bool is_across_;
  std::int64_t advance_;
};

// One pass over a block, whose loops also fetch `share` quarters of the next one.
template <class Form, class Body>
HWY_INLINE void for_each_strip(const RowBlock& block, int share, const Body& body) {
  const std::int64_t rows_each = Form::is_across(block) ? kLanes<typename Form::Value> : 1;
  std::int64_t begin = 0;
  do {
    const std::int64_t end = std::min(begin + block.strip_length, block.length);
    for (std::int64_t row = 0; row < block.rows; row += rows_each)
      body(Strip<Form>(block, row, begin, end, share));
    begin = end;
  } while (begin < block.length);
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
