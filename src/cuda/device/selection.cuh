#pragma once

#include "src/cuda/device/selection.h"
#include "src/cuda/device/team.cuh"

namespace tessera::cuda {

// The entry that comes first is the least. No two of a row are equal, so any sort is stable.
// `Word` is u32 where both the key and the position fit it, or else u64.
template <class Word>
struct alignas(2 * sizeof(Word)) Entry {
  static Entry last() { return {~Word{0}, ~Word{0}}; }
  bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }

  Word key, position;
};

inline u32 as_unsigned(i32 bits) { return bits; }
inline u64 as_unsigned(i64 bits) { return bits; }
template <class Bits>
using Unsigned = decltype(as_unsigned(Bits{}));

template <class Word, class V>
Word key_of(V value, const SelectionArgs& args) {
  constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
  Word key;
  if constexpr (kIsFloating<V>) {
    Word bits;
    if constexpr (sizeof(Word) == 8) {
      bits = __double_as_longlong(value);
    } else {
      bits = __float_as_uint(value);
    }
    key = value < 0 ? ~bits : bits | kSign;
  } else {
    key = static_cast<Word>(value) ^ kSign;
  }
  const Word nan_key = args.is_nan_first ? 0 : ~Word{0}, flip = args.is_descending ? ~Word{0} : 0;
  return value != value ? nan_key : key ^ flip;
}

template <class E, class T>
E entry_of(T value, i64 position, const SelectionArgs& args) {
  using Word = decltype(E::key);
  return {key_of<Word>(widen(value), args), static_cast<Word>(position)};
}

template <class T, class E, int kCandidates>
E read_candidate(const SelectionArgs& args, i64 row, i64 number) {
  const E* entries =
      static_cast<const E*>(args.from.entries) + row * args.from.count * args.from.length;
  if (kCandidates == kEntries) return entries[number];
  i64 position = number;
  if constexpr (kCandidates == kMembers) {
    const i64 member = args.group - 1;
    position = (entries[number >> exponent_of(args.group)].position & ~member) | (number & member);
    if (position >= args.length) return E::last();
  }
  return entry_of<E>(element<T>(args.in, locate(args.rows, row)[args.kIn], position), position,
                     args);
}

template <class E>
void write_entry(const SelectionArgs& args, i64 row, i64 run, i64 place, const E& entry) {
  if (args.to.entries) {
    static_cast<E*>(args.to.entries)[(row * args.to.count + run) * args.to.length + place] = entry;
  } else {
    element<i64>(args.indices, locate(args.rows, row)[args.kIndices], place) =
        args.start + entry.position;
  }
}

// Runs of one entry need no sorting: a team scans each tile. With packs wider than 1, rows are
// dense and hold whole packs.
template <class T, class Bits, int kWidth>
void find_first(const SelectionArgs& args) {
  using E = Entry<Unsigned<Bits>>;
  const auto first_of = [](E a, E b) {
    const bool is_b = b < a;
    return E{is_b ? b.key : a.key, is_b ? b.position : a.position};
  };
  const Team team(args.team);
  const i64 inner_count = args.rows_interleave ? args.rows.count : args.to.count;
  const i64 outer = team.number() / inner_count, inner = team.number() - outer * inner_count;
  const i64 row = args.rows_interleave ? inner : outer, tile = args.rows_interleave ? outer : inner;
  const bool exists = row < args.rows.count && tile < args.to.count;
  const i64 offset = exists ? locate(args.rows, row)[args.kIn] : 0, start = tile * args.tile;
  const int count = exists ? prim::min<i64>(args.tile, args.length - start) : 0;

  constexpr int kBatch = kWidth > 1 ? 4 : 8;
  const int spacing = team.size * kWidth;
  E first = E::last();
  for (int next = team.member * kWidth; next < count; next += kBatch * spacing) {
    // Past the end, a thread meets its first pack again. With no branch, the loads overlap.
    i64 positions[kBatch];
    Pack<T, kWidth> packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      positions[i] = start + (next + i * spacing < count ? next + i * spacing : next);
      packs[i] = load_pack<kWidth>(&element<T>(args.in, offset, positions[i]));
    }
#pragma unroll
    for (int i = 0; i < kBatch * kWidth; ++i) {
      first = first_of(first, entry_of<E>(packs[i / kWidth][i % kWidth],
                                          positions[i / kWidth] + i % kWidth, args));
    }
  }
  first = team.reduce(first, first_of);
  if (exists && team.member == 0) write_entry(args, row, tile, 0, first);
}

// Bitonic sorting of the runs of `length` that start every `spacing` lengths in a block.
template <class E>
struct BlockRuns {
  // Orders each entry and the one whose place differs in the bits `flip`, the highest being `bit`.
  void compare(int bit, int flip) const {
    for (int pair = threadIdx.x; pair < count / 2; pair += kBlockThreads) {
      const int packed = (pair & ~(bit - 1)) * 2 + (pair & (bit - 1));
      const int low = spread(packed), high = spread(packed ^ flip);
      const E a = entries[low], b = entries[high];
      if (b < a) {
        entries[low] = b;
        entries[high] = a;
      }
    }
    __syncthreads();
  }

  void sort() const {
    for (int half = 1; half < length; half *= 2) {
      compare(half, 2 * half - 1);
      for (int bit = half / 2; bit > 0; bit /= 2) compare(bit, bit);
    }
  }

  // Replaces each two sorted runs by the first half of their merger.
  void halve() {
    const int other = spacing * length;
    spacing *= 2;
    count /= 2;
    for (int i = threadIdx.x; i < count; i += kBlockThreads) {
      const E mirrored = entries[spread(i ^ (length - 1)) + other];
      if (mirrored < entries[spread(i)]) entries[spread(i)] = mirrored;
    }
    __syncthreads();
    for (int bit = length / 2; bit > 0; bit /= 2) compare(bit, bit);
  }

  // Where an entry lies, from its number among those of the runs.
  int spread(int packed) const {
    const int place = packed & (length - 1);
    return (packed - place) * spacing + place;
  }

  E* entries;
  int length;
  int spacing = 1;
  int count = kBlockEntries;  // In all the runs.
};

// A block takes as many tiles as fill its shared memory, and sorts only as much of each as is kept.
template <class T, class Bits, int kCandidates>
void sort_tiles(const SelectionArgs& args) {
  using E = Entry<Unsigned<Bits>>;
  __shared__ E entries[kBlockEntries];
  const auto for_each_entry = [&](auto visit) {
    for (int i = threadIdx.x; i < kBlockEntries; i += kBlockThreads) {
      const i64 number = (i64{blockIdx.x} * kBlockEntries + i) >> exponent_of(args.tile);
      visit(entries[i], number / args.to.count, number % args.to.count, i & (args.tile - 1));
    }
  };
  for_each_entry([&](E& entry, i64 row, i64 tile, int place) {
    const i64 number = tile * args.tile + place;
    entry = row < args.rows.count && number < args.candidates
                ? read_candidate<T, E, kCandidates>(args, row, number)
                : E::last();
  });
  __syncthreads();
  BlockRuns<E> runs{entries, args.kept_tile};
  runs.sort();
  while (runs.spacing * runs.length < args.tile) runs.halve();
  for_each_entry([&](E& entry, i64 row, i64 tile, int place) {
    if (row < args.rows.count && place < args.to.length) write_entry(args, row, tile, place, entry);
  });
}

// A thread finds one entry's place in the merger, by a binary search of the other run. An odd run
// out meets one of padding.
template <class Bits>
void merge_runs(const SelectionArgs& args) {
  using E = Entry<Unsigned<Bits>>;
  const i64 length = args.from.length, runs = 2 * args.to.count;
  const i64 place = global_thread() % length, run = global_thread() / length % runs;
  const i64 row = global_thread() / length / runs;
  if (row >= args.rows.count) return;
  const auto entry_at = [&](i64 of_run, i64 i) {
    const E* entries = static_cast<const E*>(args.from.entries);
    return of_run < args.from.count ? entries[(row * args.from.count + of_run) * length + i]
                                    : E::last();
  };
  const E own = entry_at(run, place);
  i64 ahead = 0;
  for (i64 end = length; ahead < end;) {
    const i64 middle = (ahead + end) / 2;
    const E other = entry_at(run ^ 1, middle);
    // Padding ties with padding, and then the earlier run goes first.
    if (run % 2 == 0 ? other < own : !(own < other)) {
      ahead = middle + 1;
    } else {
      end = middle;
    }
  }
  if (place + ahead < args.to.length) write_entry(args, row, run / 2, place + ahead, own);
}

}  // namespace tessera::cuda
