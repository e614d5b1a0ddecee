#include "src/array/kernels/indexing.h"

#include <atomic>
#include <utility>
#include <vector>

#include "src/array/backend.h"
#include "src/array/elementwise.h"
#include "src/array/iteration.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

using kernels::Lookup;
using std::int64_t;

// Shorter slices are quicker element by element.
constexpr int64_t kShortestSlice = 16;
constexpr int64_t kTile = 1024;
constexpr int64_t kNone = -1;

// Offsets or strides, in elements.
struct Position {
  int64_t picked;
  int64_t table;
  int64_t index;

  bool operator==(const Position&) const = default;
  Position moved(const Position& stride, int64_t steps) const {
    return {picked + stride.picked * steps, table + stride.table * steps,
            index + stride.index * steps};
  }
};

[[gnu::cold]] void report_out_of_range(int64_t index, int64_t bound) {
  Fault& fault = *backend(Device::cpu).fault();
  std::int32_t expected = Fault::none;
  if (!std::atomic_ref(fault.kind).compare_exchange_strong(expected, Fault::index_out_of_range)) {
    return;
  }
  fault.value = index;
  fault.bound = bound;
}

// Finds where in the local table an index points.
struct Locator {
  // Calls `found(coordinate)`, or else `missing()`.
  template <class Found, class Missing>
  [[gnu::always_inline]] void operator()(int64_t offset, const Found& found,
                                         const Missing& missing) const {
    const int64_t index = indices[offset];
    const std::uint64_t own = static_cast<std::uint64_t>(index) - start;
    if (own < size && index != skipped) [[likely]]
      return found(static_cast<int64_t>(own));
    if (index < 0 || index >= bound) report_out_of_range(index, bound);
    missing();
  }

  const int64_t* indices;
  int64_t start;
  std::uint64_t size;
  int64_t bound;
  int64_t skipped;
};

// Runs of elements that lie evenly.
struct Block {
  Position first;
  Position between_runs;
  Position within_run;
  int64_t runs;
  int64_t length;
};

// A lookup as sheets of `width` rows that lie evenly side by side, each of `length` elements.
struct Sheets {
  Sheets(const Lookup& lookup, int64_t skipped)
      : rows(Iteration::over_rows({&lookup.picked, &lookup.table, &lookup.index}, lookup.dim)),
        length(lookup.picked.size(lookup.dim)),
        width(rows.size(0)),
        along{lookup.picked.stride(lookup.dim), 0, lookup.index.stride(lookup.dim)},
        across{rows.stride(0, 0), rows.stride(1, 0), rows.stride(2, 0)},
        table_stride(lookup.table.stride(lookup.dim)),
        locate{lookup.index.data<int64_t>(), lookup.start,
               static_cast<std::uint64_t>(lookup.table.size(lookup.dim)), lookup.bound, skipped} {}

  Position first_of(int64_t sheet) const {
    if (rows.rank() == 1) return {};
    return {rows.offset(0, sheet, 1), rows.offset(1, sheet, 1), rows.offset(2, sheet, 1)};
  }
  bool is_walked_across() const {
    return width > 2 && (length == 1 || across.picked <= along.picked);
  }
  bool takes_slices() const {
    return is_walked_across() && across.index == 0 && width >= kShortestSlice;
  }

  // Calls `visit(block)` for elements [from, to) of rows [begin, end), which it sees in order
  // within each row.
  template <class Visit>
  void for_each_block(int64_t begin, int64_t end, int64_t from, int64_t to,
                      const Visit& visit) const {
    for (int64_t row = begin, count = 0; row < end; row += count) {
      count = std::min(end - row, width - row % width);
      const Position first = first_of(row / width).moved(across, row % width).moved(along, from);
      visit(is_walked_across() ? Block{first, along, across, to - from, count}
                               : Block{first, across, along, count, to - from});
    }
  }

  Iteration rows;
  int64_t length;
  int64_t width;
  Position along;
  Position across;
  int64_t table_stride;
  Locator locate;
};

// Calls `pair(element, partner)` for each element of a block, or else `lone(element)`. What the
// loop needs is passed by value, so that no store can be taken to change it.
template <class T, class Pair, class Lone>
[[gnu::noinline]] void pair_up(T* picked, T* table, Block block, Locator locate,
                               int64_t table_stride, Pair pair, Lone lone) {
  const auto walk = [&](const Position stride, const int64_t spacing)
      __attribute__((always_inline)) {
    for (int64_t run = 0; run < block.runs; ++run) {
      const Position first = block.first.moved(block.between_runs, run);
      T* const elements = picked + first.picked;
      T* const partners = table + first.table;
      for (int64_t i = 0; i < block.length; ++i) {
        T& element = elements[i * stride.picked];
        locate(
            first.index + i * stride.index,
            [&](int64_t found) { pair(element, partners[i * stride.table + found * spacing]); },
            [&] { lone(element); });
      }
    }
  };
  constexpr Position kDenseRow = {1, 0, 1};
  block.within_run == kDenseRow&& table_stride == 1 ? walk(kDenseRow, 1)
                                                    : walk(block.within_run, table_stride);
}

template <class Word>
void gather_words(const Lookup& lookup) {
  const Sheets sheets(lookup, kNone);
  Word* picked = lookup.picked.data<Word>();
  Word* table = lookup.table.data<Word>();
  const auto visit = [&](const Block& block) {
    if (!sheets.takes_slices()) {
      return pair_up(
          picked, table, block, sheets.locate, sheets.table_stride,
          [](Word& element, Word partner) { element = partner; },
          [](Word& element) { element = 0; });
    }
    for (int64_t run = 0; run < block.runs; ++run) {
      const Position at = block.first.moved(block.between_runs, run);
      const auto copy_slice = [&](const Word* from, int64_t stride) {
        copy_run(picked + at.picked, sheets.across.picked, from, stride, sizeof(Word),
                 block.length);
      };
      const Word zero = 0;
      sheets.locate(
          at.index,
          [&](int64_t found) {
            copy_slice(table + at.table + found * sheets.table_stride, sheets.across.table);
          },
          [&] { copy_slice(&zero, 0); });
    }
  };

  const int64_t rows = sheets.rows.count();
  const bool splits_rows =
      (sheets.is_walked_across() ? sheets.rows.count(1) : rows) > sheets.length;
  parallel_for(splits_rows ? rows : sheets.length, grain_for(splits_rows ? sheets.length : rows),
               [&](int64_t begin, int64_t end) {
                 sheets.for_each_block(splits_rows ? begin : 0, splits_rows ? end : rows,
                                       splits_rows ? 0 : begin, splits_rows ? sheets.length : end,
                                       visit);
               });
}

void gather(const Lookup& lookup) {
  if (lookup.picked.numel() == 0) return;
  switch (size_of(lookup.table.dtype())) {
    case 1:
      return gather_words<std::uint8_t>(lookup);
    case 2:
      return gather_words<std::uint16_t>(lookup);
    case 4:
      return gather_words<std::uint32_t>(lookup);
    default:
      return gather_words<std::uint64_t>(lookup);
  }
}

// Integers wrap.
template <class T>
using Summed = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;

// Slices with one index are chained, so that each row of the table is summed by one thread, in
// order, and rounded once.
template <class T>
void add_slices(const Lookup& lookup, const Sheets& sheets, const Position& corner) {
  std::vector<int64_t> first(lookup.table.size(lookup.dim), kNone);
  std::vector<int64_t> next(sheets.length);
  std::vector<int64_t> touched;
  for (int64_t i = sheets.length - 1; i >= 0; --i) {
    const auto chain = [&](int64_t found) {
      if (first[found] == kNone) touched.push_back(found);
      next[i] = std::exchange(first[found], i);
    };
    sheets.locate(corner.moved(sheets.along, i).index, chain, [] {});
  }

  const DType dtype = lookup.table.dtype();
  const auto add_chains = [&](int64_t begin, int64_t end) {
    alignas(64) T sums[kTile];
    alignas(64) T tile[kTile];
    for (const int64_t found : std::span(touched).subspan(begin, end - begin)) {
      for (int64_t column = 0; column < sheets.width; column += kTile) {
        const int64_t count = std::min(kTile, sheets.width - column);
        const Position at = corner.moved(sheets.across, column);
        std::byte* row =
            lookup.table.data() + (at.table + found * sheets.table_stride) * size_of(dtype);
        read_run(sums, row, dtype, sheets.across.table, count);
        for (int64_t i = first[found]; i != kNone; i = next[i]) {
          const std::byte* slice =
              lookup.picked.data() + at.moved(sheets.along, i).picked * size_of(dtype);
          const T* terms = view_run(tile, slice, dtype, sheets.across.picked, count);
#pragma omp simd
          for (int64_t j = 0; j < count; ++j) sums[j] = Summed<T>(sums[j]) + terms[j];
        }
        write_run(row, dtype, sheets.across.table, sums, count);
      }
    }
  };
  parallel_for(std::ssize(touched), grain_for(sheets.width), add_chains);
}

template <class T>
void scatter_add_as(const Lookup& lookup, int64_t skipped) {
  const Sheets sheets(lookup, skipped);
  if (sheets.takes_slices()) {
    parallel_for(sheets.rows.count(1), grain_for(sheets.length * sheets.width),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t sheet = begin; sheet < end; ++sheet) {
                     add_slices<T>(lookup, sheets, sheets.first_of(sheet));
                   }
                 });
    return;
  }
  if (lookup.table.dtype() != dtype_of<T>()) {
    const Array sums = cast(lookup.table, dtype_of<T>());
    scatter_add_as<T>({cast(lookup.picked, dtype_of<T>()), sums, lookup.index, lookup.dim,
                       lookup.start, lookup.bound},
                      skipped);
    return copy(lookup.table, sums);
  }

  using Sum = Summed<T>;
  const auto visit = [&](const Block& block) {
    pair_up(
        lookup.picked.data<Sum>(), lookup.table.data<Sum>(), block, sheets.locate,
        sheets.table_stride, [](Sum term, Sum& sum) { sum += term; }, [](Sum /*term*/) {});
  };
  parallel_for(sheets.rows.count(), grain_for(sheets.length), [&](int64_t begin, int64_t end) {
    sheets.for_each_block(begin, end, 0, sheets.length, visit);
  });
}

void scatter_add(const Lookup& lookup, int64_t skipped) {
  if (lookup.picked.numel() == 0) return;
  const DType dtype = lookup.table.dtype();
  if (dtype == f64) return scatter_add_as<double>(lookup, skipped);
  if (is_floating(dtype)) return scatter_add_as<float>(lookup, skipped);
  scatter_add_as<int64_t>(lookup, skipped);
}

const bool registered = kernels::gather.implement(Device::cpu, gather) &&
                        kernels::scatter_add.implement(Device::cpu, scatter_add);

}  // namespace
}  // namespace tessera::cpu
