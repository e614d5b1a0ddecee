#pragma once

#include "src/cuda/device/rows.h"
#include "src/cuda/device/team.cuh"

namespace tessera::cuda {

template <class T>
T* start_of_row(const RowOperand& operand, i64 row, i64 inner) {
  const i64 outer = inner == 1 ? row : row / inner;
  return static_cast<T*>(operand.data) + outer * operand.outer_stride +
         (row - outer * inner) * operand.inner_stride;
}

// Two values that are summed together, for the price of one.
template <class V>
struct Pair {
  Pair operator+(const Pair& other) const { return {first + other.first, second + other.second}; }

  V first, second;
};

// A thread's share of one part of a row: `kCount` values of type `V`, in packs of `kWidth` that lie
// a team apart. With packs wider than 1, rows are dense and hold whole packs.
template <class V, int kWidth, int kCount, bool kInterleaved>
struct Tile {
  using Values = V[kCount];

  explicit Tile(const RowArgs& args)
      : args(args),
        team(args.team),
        group(team.number() % args.groups),
        part(team.number() / args.groups),
        first(part * team.size * kCount + team.member * kWidth) {
    turn_to(0);
  }

  void turn_to(int turn) {
    row = turn * args.groups + group;
    left = exists() ? up_to_a_part(args.length - first) : 0;
  }
  bool exists() const { return row < args.rows && part < args.parts; }
  int up_to_a_part(i64 count) const { return prim::min<i64>(count, team.size * kCount); }
  V part_length() const { return up_to_a_part(args.length - part * team.size * kCount); }
  // Of the pack that starts with value `i`.
  int distance(int i) const { return i * team.size; }
  bool has(int i) const { return distance(i) < left; }

  // Visits the values that the row has.
  template <class Visit>
  void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      if (!has(i)) continue;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) visit(i + lane);
    }
  }

  template <class T>
  void load(const T* start, i64 stride, Values& values) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      Pack<T, kWidth> pack = {};
      if (has(i))
        pack = load_pack<kWidth>(start + (first + distance(i)) * (kWidth > 1 ? 1 : stride));
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) values[i + lane] = widen(pack[lane]);
    }
  }
  template <class T>
  void load(const RowOperand& operand, Values& values) const {
    load(start_of_row<const T>(operand, row, args.inner), operand.stride, values);
  }

  template <class T, class ValueOf>
  void store(T* start, i64 stride, ValueOf value_of) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      if (!has(i)) continue;
      Pack<T, kWidth> pack;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) pack[lane] = narrow<T>(value_of(i + lane));
      store_pack(start + (first + distance(i)) * (kWidth > 1 ? 1 : stride), pack);
    }
  }
  template <class T, class ValueOf>
  void store_output(ValueOf value_of) const {
    store(start_of_row<T>(args.output, row, args.inner), args.output.stride, value_of);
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
  i64 group, part, first, row;
  int left;  // In the row, from this thread's first value on.
};

// exp(x - greatest), but 1 where both are the same infinity.
template <class V>
V relative_exp(V x, V greatest) {
  return prim::exp(x == greatest ? 0 : x - greatest);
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
            return read(part, 1) * relative_exp(read(part, 0), greatest);
          }));
  }
  for (; field < args.fields; ++field) {
    write(field, combine(V{}, Sum(), [&](i64 part) { return read(part, field); }));
  }
}

}  // namespace tessera::cuda
