// Selection works on keys: signed integers, greater for an element that comes earlier. NaN, zeros
// of both signs and the direction are dealt with once, where keys are made.
#include "src/array/kernels/selection.h"

#include <numeric>
#include <vector>

#include "src/array/iteration.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

#define HWY_TARGET_INCLUDE "src/cpu/selection.cpp"
#include "src/cpu/selection_keys.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using kernels::Selection;
using std::int64_t;

constexpr int64_t kTile = 1024;
// How many elements ahead memory is asked for.
constexpr int64_t kAhead = 3072;

// A vector at rest.
template <class Key>
struct alignas(sizeof(Key) * kLanes<Key>) Lanes {
  HWY_INLINE Vec<Key> get() const { return load(lanes); }
  HWY_INLINE void set(Vec<Key> v) { store(v, lanes); }

  Key lanes[kLanes<Key>];
};

// Selects from one row at a time. A first pass keeps only the peak of each few keys. The k-th
// greatest peak is a floor for the k-th greatest key, and little more than k keys reach it, so a
// second pass reads only their blocks, from the cache.
template <class T>
class RowSelector {
 public:
  using Key = KeyOf<T>;

  RowSelector(const Selection& selection, int64_t k)
      : reader_(selection.in, selection.in.stride(selection.dim), selection.order), k_(k) {}

  // The first k of elements [begin, end) of the row at `offset`, in order.
  const Ranking<Key>& select(int64_t offset, int64_t begin, int64_t end) {
    offset_ = offset;
    floor_ = kLowest;
    found_.resize(0);
    if (end - begin <= std::max(2 * kWidth, 4 * k_)) {
      take_all(begin, end);
    } else {
      const int64_t segment = std::max(kShortestSegment, k_ * 2 * kStep);
      for (int64_t first = begin; first < end; first += segment) {
        filter(first, std::min(first + segment, end));
      }
    }
    found_.keep_first(k_);
    return found_;
  }

 private:
  static constexpr int64_t kWidth = kLanes<Key>;
  static constexpr int64_t kVectorsInStep = 8;
  static constexpr int64_t kStep = kVectorsInStep * kWidth;
  // It stays in L2 between the passes.
  static constexpr int64_t kShortestSegment = 65536;
  static constexpr Key kLowest = std::numeric_limits<Key>::min();

  void take_all(int64_t begin, int64_t end) {
    found_.resize(end - begin);
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t count = std::min(kTile, end - first);
      const T* values = reader_.view(offset_, first, count, tile_);
      for (int64_t i = 0; i < count; i += kWidth) {
        store(reader_.keys(values + i, count - i), found_.keys() + (first - begin) + i);
      }
    }
    std::iota(found_.positions(), found_.positions() + (end - begin), begin);
  }

  void filter(int64_t begin, int64_t end) {
    // Longer blocks leave fewer peaks to go through, but about k of them are read again.
    int64_t block = kTile;
    while (block > kStep && k_ * block * block > 2 * kWidth * (end - begin)) block /= 2;
    // The floor is close only if there are many more peaks than k.
    while (block > kWidth && (end - begin) * kWidth < 2 * k_ * block) block /= 2;
    const int64_t blocks = find_peaks(begin, end, block);
    if (blocks * kWidth >= k_) floor_ = std::max(floor_, kth_peak(blocks));

    for (int64_t i = 0; i < blocks; ++i) {
      if (hn::AllTrue(Tag<Key>(), peaks_[i].get() < splat(floor_))) continue;
      const int64_t first = begin + i * block;
      take_above_floor(first, std::min(block, end - first));
      if (found_.size() < 2 * k_) continue;
      // Later keys lose ties, so they must now beat the k-th.
      found_.keep_first(k_);
      const Key last = found_.keys()[k_ - 1];
      if (last == std::numeric_limits<Key>::max()) return;
      floor_ = last + 1;
    }
  }

  // Each lane of each block has a peak. Returns the number of blocks.
  int64_t find_peaks(int64_t begin, int64_t end, int64_t block) {
    peaks_.resize(std::max<int64_t>(std::ssize(peaks_), (end - begin) / block + 1));
    Lanes<Key>* peak = peaks_.data();
    const KeyReader<T> reader = reader_;
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t count = std::min(kTile, end - first);
      const T* values = reader.view(offset_, first, count, tile_);
      for (int64_t i = 0; i < count; ++peak) {
        const int64_t stop = std::min(i + block, count);
        auto greatest = splat(kLowest);
        for (; i + kStep <= stop; i += kStep) {
          reader.prefetch(offset_, first + i + kAhead, kStep);
          greatest = hn::Max(greatest, reader.template greatest_keys<kVectorsInStep>(values + i));
        }
        for (; i < stop; i += kWidth)
          greatest = hn::Max(greatest, reader.keys(values + i, count - i));
        peak->set(greatest);
      }
    }
    return peak - peaks_.data();
  }

  // No more than the k-th greatest peak: that of a few more than k groups of them.
  Key kth_peak(int64_t blocks) {
    const int64_t vectors = std::min(blocks, (2 * k_ + kWidth - 1) / kWidth);
    groups_.resize(vectors * kWidth);
    for (int64_t vector = 0; vector < vectors; ++vector) {
      auto greatest = splat(kLowest);
      for (int64_t i = vector; i < blocks; i += vectors)
        greatest = hn::Max(greatest, peaks_[i].get());
      store(greatest, groups_.keys() + vector * kWidth);
    }
    if (k_ == 1) return hn::GetLane(hn::MaxOfLanes(Tag<Key>(), load(groups_.keys())));
    groups_.keep_first(k_);
    return groups_.keys()[k_ - 1];
  }

  void take_above_floor(int64_t first, int64_t count) {
    const T* values = reader_.view(offset_, first, count, tile_);
    // Bits in place of a branch for each vector, which could not be predicted.
    for (int64_t word = 0; word < count; word += 64) {
      const int64_t length = std::min<int64_t>(64, count - word);
      Key keys[64];
      std::uint64_t below = length < 64 ? ~std::uint64_t{0} << length : 0;
      for (int64_t i = 0; i < length; i += kWidth) {
        const auto vector = reader_.keys(values + word + i, length - i);
        store(vector, keys + i);
        below |= bits_of<Key>(vector < splat(floor_)) << i;
      }
      for (std::uint64_t taken = ~below; taken != 0; taken &= taken - 1) {
        found_.add(keys[std::countr_zero(taken)], first + word + std::countr_zero(taken));
      }
    }
  }

  const KeyReader<T> reader_;
  const int64_t k_;
  int64_t offset_ = 0;
  Key floor_ = kLowest;
  Ranking<Key> found_;
  Ranking<Key> groups_;
  std::vector<Lanes<Key>> peaks_;
  alignas(64) T tile_[kTile];
};

// One place in as many sorted lists as a vector has lanes.
template <class Key>
struct Place {
  Lanes<Key> keys;
  Lanes<Key> positions;
};

// Puts each lane's key in its list, and drops what stood at `last`. `enters` marks the lanes whose
// key beats that.
template <class Key, class Mask>
HWY_INLINE void insert(Place<Key>* lists, int64_t last, Mask enters, Vec<Key> key,
                       Vec<Key> position) {
  auto keys = hn::IfThenElse(enters, key, lists[last].keys.get());
  auto positions = hn::IfThenElse(enters, position, lists[last].positions.get());
  for (int64_t at = last; at > 0; --at) {
    const auto keys_before = lists[at - 1].keys.get();
    const auto positions_before = lists[at - 1].positions.get();
    const auto passes = key > keys_before;
    lists[at].keys.set(hn::IfThenElse(passes, keys_before, keys));
    lists[at].positions.set(hn::IfThenElse(passes, positions_before, positions));
    keys = hn::IfThenElse(passes, key, keys_before);
    positions = hn::IfThenElse(passes, position, positions_before);
  }
  lists[0].keys.set(keys);
  lists[0].positions.set(positions);
}

// Selects from rows [begin, end), a row in each lane.
template <class T>
void select_across(const Selection& selection, const Iteration& rows, int64_t begin, int64_t end) {
  using Key = KeyOf<T>;
  constexpr int64_t kWidth = kLanes<Key>;
  constexpr int64_t kListsInCache = 4096;
  const Array& in = selection.in;
  const Array& indices = selection.indices;
  const int64_t k = indices.size(selection.dim);
  const int64_t length = in.size(selection.dim);
  const int64_t step = in.stride(selection.dim);
  const KeyReader<T> reader(in, rows.stride(0, 0), selection.order);
  // Rows that lie apart are read again for each position, so fewer are taken at a time.
  const int64_t strip = std::min(rows.stride(0, 0) > step ? kTile / 8 : kTile,
                                 (kListsInCache / k + kWidth - 1) / kWidth * kWidth);
  const auto every_lane = hn::FirstN(Tag<Key>(), kWidth);
  std::vector<Place<Key>> places(k * ((std::min(strip, end - begin) + kWidth - 1) / kWidth));
  alignas(64) T tile[kTile];

  for (int64_t row = begin, count = 0; row < end; row += count) {
    count = std::min({strip, end - row, rows.size(0) - row % rows.size(0)});
    const int64_t first = rows.offset(0, row);
    for (int64_t i = 0; i < length; ++i) {
      const T* values = reader.view(first + i * step, 0, count, tile);
      reader.prefetch(first + (i + 1 + kAhead / count) * step, 0, count);
      const auto position = splat(static_cast<Key>(i));
      const int64_t last = std::min(i, k - 1);
      Place<Key>* lists = places.data();
      for (int64_t j = 0; j < count; j += kWidth, lists += k) {
        const auto key = reader.keys(values + j, count - j);
        const auto enters = i < k ? every_lane : key > lists[last].keys.get();
        if (k == 1 || !hn::AllFalse(Tag<Key>(), enters)) insert(lists, last, enters, key, position);
      }
    }
    const int64_t stride = rows.stride(1, 0);
    const int64_t start = selection.start;
    for (int64_t i = 0; i < k; ++i) {
      int64_t* out =
          indices.data<int64_t>() + rows.offset(1, row) + i * indices.stride(selection.dim);
      for (int64_t j = 0; j < count; j += kWidth) {
        const Key* positions = places[j / kWidth * k + i].positions.lanes;
        for (int64_t lane = 0; lane < std::min(kWidth, count - j); ++lane) {
          out[(j + lane) * stride] = start + positions[lane];
        }
      }
    }
  }
}

// Selects one element from each of rows [begin, end), which fit in a tile.
template <class T>
void select_one_of_few(const Selection& selection, const Iteration& rows, int64_t begin,
                       int64_t end) {
  using Key = KeyOf<T>;
  const int64_t length = selection.in.size(selection.dim);
  const KeyReader<T> reader(selection.in, selection.in.stride(selection.dim), selection.order);
  int64_t* const out = selection.indices.data<int64_t>();
  alignas(64) T tile[kTile];
  for (int64_t row = begin; row < end; ++row) {
    const T* values = reader.view(rows.offset(0, row), 0, length, tile);
    auto keys = reader.keys(values, length);
    auto starts = splat<Key>(0);
    for (int64_t i = kLanes<Key>; i < length; i += kLanes<Key>) {
      const auto next = reader.keys(values + i, length - i);
      starts = hn::IfThenElse(next > keys, splat<Key>(i), starts);
      keys = hn::Max(keys, next);
    }
    const auto positions = hn::IfThenElse(keys == hn::MaxOfLanes(Tag<Key>(), keys),
                                          starts + hn::Iota(Tag<Key>(), 0), splat<Key>(kTile));
    out[rows.offset(1, row)] = selection.start + hn::GetLane(hn::MinOfLanes(Tag<Key>(), positions));
  }
}

template <class Key>
void write_row(const Selection& selection, int64_t offset, const Ranking<Key>& ranking) {
  int64_t* out = selection.indices.data<int64_t>() + offset;
  const int64_t stride = selection.indices.stride(selection.dim);
  const int64_t start = selection.start;
  const int64_t* positions = ranking.positions();
  for (int64_t i = 0, count = ranking.size(); i < count; ++i)
    out[i * stride] = start + positions[i];
}

template <class T>
void select_as(const Selection& selection) {
  using Key = KeyOf<T>;
  constexpr int64_t kLongestList = 64;
  const Iteration rows = Iteration::over_rows({&selection.in, &selection.indices}, selection.dim);
  const int64_t length = selection.in.size(selection.dim);
  const int64_t k = selection.indices.size(selection.dim);

  // One of few is quickly found along the row, unless the row must be converted first.
  const int64_t longest_short_row = k == 1 && selection.in.dtype() == dtype_of<T>() ? 8 : 64;
  const bool rows_interleave = rows.stride(0, 0) < selection.in.stride(selection.dim);
  if (2 * rows.size(0) > kLanes<Key> && k <= kLongestList &&
      (rows_interleave ? length <= std::numeric_limits<Key>::max() : length <= longest_short_row)) {
    return parallel_for(rows.count(), std::max(grain_for(length), kLanes<Key>),
                        [&](int64_t begin, int64_t end)
                            HWY_ATTR { select_across<T>(selection, rows, begin, end); });
  }

  if (k == 1 && length <= kTile) {
    return parallel_for(rows.count(), grain_for(length), [&](int64_t begin, int64_t end) HWY_ATTR {
      select_one_of_few<T>(selection, rows, begin, end);
    });
  }

  // Threads share each of a few long rows. The answer is exact, so it cannot depend on how.
  const int64_t most_pieces = length / std::max(grain_for(1), 8 * k);
  const int64_t pieces = most_pieces > 1 && rows.count() < thread_count()
                             ? std::min<int64_t>(most_pieces, thread_count())
                             : 1;
  std::vector<Ranking<Key>> parts(pieces > 1 ? rows.count() * pieces : 0);
  parallel_for(rows.count() * pieces, grain_for(length), [&](int64_t begin, int64_t end) HWY_ATTR {
    RowSelector<T> selector(selection, k);
    for (int64_t task = begin; task < end; ++task) {
      if (pieces == 1) {
        write_row(selection, rows.offset(1, task),
                  selector.select(rows.offset(0, task), 0, length));
      } else {
        const int64_t piece = task % pieces;
        parts[task] = selector.select(rows.offset(0, task / pieces), length * piece / pieces,
                                      length * (piece + 1) / pieces);
      }
    }
  });
  for (int64_t first = 0; first < std::ssize(parts); first += pieces) {
    for (int64_t piece = 1; piece < pieces; ++piece) {
      Ranking<Key>& part = parts[first + piece];
      for (int64_t i = 0; i < k; ++i) parts[first].add(part.keys()[i], part.positions()[i]);
    }
    parts[first].keep_first(k);
    write_row(selection, rows.offset(1, first / pieces), parts[first]);
  }
}

void select_first(const Selection& selection) {
  if (selection.indices.numel() == 0) return;
  const DType dtype = selection.in.dtype();
  if (dtype == f64) return select_as<double>(selection);
  if (is_floating(dtype)) return select_as<float>(selection);
  select_as<int64_t>(selection);
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {
static const bool registered =
    kernels::select_first.implement(Device::cpu, TESSERA_BEST(select_first));
}  // namespace tessera::cpu
#endif
