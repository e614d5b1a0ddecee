#pragma once

#include "src/cuda/device/rows.h"
#include "src/cuda/device/team.cuh"

namespace tessera::cuda {

// A row's position in the dimensions before its own, and in those after it.
struct RowPlace {
  static RowPlace of(i64 row, i64 inner_size) {
    const i64 outer = inner_size == 1 ? row : row / inner_size;
    return {outer, row - outer * inner_size};
  }

  template <class T>
  T* start(const RowOperand& operand) const {
    return static_cast<T*>(operand.data) + outer * operand.outer_stride +
           inner * operand.inner_stride;
  }

  i64 outer, inner;
};

// Two values that are summed together, for the price of one.
template <class V>
struct Pair {
  Pair operator+(const Pair& other) const { return {first + other.first, second + other.second}; }

  V first, second;
};

// A thread's share of one part of a row: `kCount` values of type `V`, in packs of `kWidth` that lie
// a team apart. With packs wider than 1, rows are dense and hold whole packs. A `kDenseTeam` other
// than 0 is the team's size, for dense rows along the last dimension: it makes distances constants.
template <class V, int kWidth, int kCount, bool kInterleaved, int kDenseTeam>
struct Tile {
  using Values = V[kCount];

  explicit Tile(const RowArgs& args)
      : args(args),
        team(kDenseTeam != 0 ? kDenseTeam : args.team),
        part(team.number() < args.groups ? 0 : team.number() / args.groups),
        group(team.number() - part * args.groups),
        first(part * team.size * kCount + team.member * kWidth) {
    turn_to(0);
  }

  void turn_to(int turn) {
    row = turn * args.groups + group;
    place = RowPlace::of(row, kDenseTeam != 0 ? 1 : args.inner);
    left = exists() ? up_to_a_part(args.length - first) : 0;
  }
  bool exists() const { return row < args.rows && part < args.parts; }
  int up_to_a_part(i64 count) const { return prim::min<i64>(count, team.size * kCount); }
  V part_length() const { return up_to_a_part(args.length - part * team.size * kCount); }
  // Of the pack that starts with value `i`.
  int distance(int i) const { return i * team.size; }
  bool has(int i) const { return distance(i) < left; }

  template <class T>
  T* address(T* start, i64 stride, int i) const {
    const i64 step = kWidth > 1 || kDenseTeam != 0 ? 1 : stride;
    return start + first * step + distance(i) * step;
  }

  // Visits each pack's first value, and says whether the row has it.
  template <class Visit>
  void each_pack(Visit visit) const {
    // A test for each single value would cost as much as the work on it.
    if (kWidth == 1 && kDenseTeam != 0 && has(kCount - 1)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(i, true);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) visit(i, has(i));
    }
  }

  // Visits the values that the row has.
  template <class Visit>
  void each(Visit visit) const {
    each_pack([&](int i, bool is_there) {
      if (!is_there) return;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) visit(i + lane);
    });
  }

  template <class T>
  void load(const T* start, i64 stride, Values& values) const {
    each_pack([&](int i, bool is_there) {
      load_widened<kWidth>(values + i, address(start, stride, i), is_there);
    });
  }
  template <class T>
  void load(const RowOperand& operand, Values& values) const {
    load(place.start<const T>(operand), operand.stride, values);
  }

  template <class T, class ValueOf>
  void store(T* start, i64 stride, ValueOf value_of) const {
    each_pack([&](int i, bool is_there) {
      if (!is_there) return;
      Pack<T, kWidth> pack;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) pack[lane] = narrow<T>(value_of(i + lane));
      store_pack(address(start, stride, i), pack);
    });
  }
  template <class T, class ValueOf>
  void store_output(ValueOf value_of) const {
    store(place.start<T>(args.output), args.output.stride, value_of);
  }

  // Over the whole part.
  template <class Total, class Term>
  Total sum(Term term) const {
    Total total = {};
    each([&](int i) { total = total + term(i); });
    return team.reduce(total, Sum());
  }

  V field(const void* summary, int number) const {
    return exists() ? static_cast<const V*>(summary)[number * args.rows + row] : 1;
  }
  template <class... Fields>
  void write_summary(Fields... fields) const {
    if (!exists() || team.member != 0) return;
    V* next = static_cast<V*>(args.summary) + part * sizeof...(fields) * args.rows + row;
    ((*next = fields, next += args.rows), ...);
  }

  const RowArgs& args;
  Team<kInterleaved> team;
  i64 part, group, first, row;
  RowPlace place;
  int left;  // In the row, from this thread's first value on.
};

// For elements of `T`. Those of 16 bits arrive too fast for the exact function, and have far fewer
// digits than the quick one.
template <class T, class V>
V exp_for(V x) {
  if constexpr (sizeof(T) == 2 && kSame<V, f32>) {
    return fast_exp2(x * kLog2E);
  } else {
    return prim::exp(x);
  }
}

// exp(x - greatest), but 1 where both are the same infinity.
template <class T, class V>
V relative_exp(V x, V greatest) {
  return exp_for<T, V>(x == greatest ? 0 : x - greatest);
}

template <class V>
struct Moments {
  // Chan's formula.
  Moments operator+(const Moments& other) const {
    if (count == 0 || other.count == 0) return count == 0 ? other : *this;
    const V total = count + other.count, share = other.count / total, gap = other.mean - mean;
    const bool is_finite = gap - gap == 0;
    return {total, is_finite ? mean + gap * share : mean * (1 - share) + other.mean * share,
            squares + other.squares + gap * gap * count * share};
  }

  V count, mean, squares;
};

// A team takes one row.
template <class V, int kSummary>
void merge_rows(const MergeArgs& args) {
  const Team<true> team(args.team);
  const i64 row = team.number();
  const i64 parts = row < args.rows ? args.part_count : 0;
  const auto read = [&](i64 part, i64 field) {
    return static_cast<const V*>(args.parts)[(part * args.fields + field) * args.rows + row];
  };
  const auto write = [&](i64 field, V value) {
    if (row < args.rows && team.member == 0)
      static_cast<V*>(args.merged)[field * args.rows + row] = value;
  };
  const auto combine = [&](auto total, auto combiner, auto term) {
    for (i64 part = team.member; part < parts; part += team.size)
      total = combiner(total, term(part));
    return team.reduce(total, combiner);
  };

  i64 field = 0;
  if constexpr (kSummary == kMoments) {
    const Moments<V> all = combine(Moments<V>{}, Sum(), [&](i64 part) {
      return Moments<V>{read(part, 0), read(part, 1), read(part, 2)};
    });
    write(field++, all.count);
    write(field++, all.mean);
    write(field++, all.squares);
  } else if constexpr (kSummary == kExponentials) {
    const V greatest =
        combine(-prim::infinity<V>(), Greatest(), [&](i64 part) { return read(part, 0); });
    write(field++, greatest);
    write(field++, combine(V{}, Sum(), [&](i64 part) {
            return read(part, 1) * relative_exp<V>(read(part, 0), greatest);
          }));
  }
  for (; field < args.fields; ++field) {
    write(field, combine(V{}, Sum(), [&](i64 part) { return read(part, field); }));
  }
}

}  // namespace tessera::cuda
