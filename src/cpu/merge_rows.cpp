#include "src/array/kernels/rows.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

#define HWY_TARGET_INCLUDE "src/cpu/merge_rows.cpp"
#include "src/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using kernels::Summary;
using std::int64_t;

constexpr int64_t kBatchRows = 128;

// One number for each row of a batch. Merging in f64 makes the number of parts matter little.
struct Column {
  HWY_INLINE Vec<double> at(int64_t row) const { return load(values + row); }
  HWY_INLINE void set(int64_t row, Vec<double> v) { store(v, values + row); }
  HWY_INLINE void add(int64_t row, Vec<double> v) { set(row, at(row) + v); }

  alignas(64) double values[kBatchRows];
};

// The summaries of some neighbouring rows.
struct Batch {
  template <class Body>
  HWY_INLINE void for_each_vector(const Body& body) const {
    for (int64_t row = 0; row < rows; row += kLanes<double>) body(row);
  }
  void fill(Column& column, double value) const {
    for_each_vector([&](int64_t row) HWY_ATTR { column.set(row, splat(value)); });
  }
  void read(Column& column, int64_t part, int64_t field) const {
    column.set((rows - 1) / kLanes<double> * kLanes<double>, splat(0.0));
    const int64_t offset = (part * fields + field) * all_rows + first;
    convert(column.values, f64, parts.data() + offset * size_of(parts.dtype()), parts.dtype(),
            rows);
  }
  void write(const Column& column, int64_t field) const {
    const int64_t offset = field * all_rows + first;
    convert(merged.data() + offset * size_of(merged.dtype()), merged.dtype(), column.values, f64,
            rows);
  }

  const Array& merged;
  const Array& parts;
  int64_t count;
  int64_t fields;
  int64_t all_rows;
  int64_t first;
  int64_t rows;
};

void merge_sums(const Batch& batch, int64_t first_field) {
  Column sum, term;
  for (int64_t field = first_field; field < batch.fields; ++field) {
    batch.fill(sum, 0);
    for (int64_t part = 0; part < batch.count; ++part) {
      batch.read(term, part, field);
      batch.for_each_vector([&](int64_t row) HWY_ATTR { sum.add(row, term.at(row)); });
    }
    batch.write(sum, field);
  }
}

void merge_exponentials(const Batch& batch) {
  Column greatest, sum, own_greatest, own_sum;
  batch.fill(greatest, -std::numeric_limits<double>::infinity());
  for (int64_t part = 0; part < batch.count; ++part) {
    batch.read(own_greatest, part, 0);
    batch.for_each_vector([&](int64_t row) HWY_ATTR {
      greatest.set(row, hn::Max(greatest.at(row), own_greatest.at(row)));
    });
  }
  batch.fill(sum, 0);
  for (int64_t part = 0; part < batch.count; ++part) {
    batch.read(own_greatest, part, 0);
    batch.read(own_sum, part, 1);
    batch.for_each_vector([&](int64_t row) HWY_ATTR {
      const Vec<double> own = own_greatest.at(row), all = greatest.at(row);
      sum.add(row, own_sum.at(row) * exp(hn::IfThenZeroElse(own == all, own - all)));
    });
  }
  batch.write(greatest, 0);
  batch.write(sum, 1);
  merge_sums(batch, 2);
}

void merge_moments(const Batch& batch) {
  Column count, mean, squares, drift, own_count, own_mean, own_squares;
  for (Column* total : {&count, &mean, &squares, &drift}) batch.fill(*total, 0);
  for (int64_t part = 0; part < batch.count; ++part) {
    batch.read(own_count, part, 0);
    batch.read(own_mean, part, 1);
    batch.for_each_vector([&](int64_t row) HWY_ATTR {
      count.add(row, own_count.at(row));
      mean.add(row, own_count.at(row) * own_mean.at(row));
    });
  }
  const auto divisor = [&](int64_t row) HWY_ATTR { return hn::Max(count.at(row), splat(1.0)); };
  batch.for_each_vector([&](int64_t row) HWY_ATTR { mean.set(row, mean.at(row) / divisor(row)); });
  for (int64_t part = 0; part < batch.count; ++part) {
    batch.read(own_count, part, 0);
    batch.read(own_mean, part, 1);
    batch.read(own_squares, part, 2);
    batch.for_each_vector([&](int64_t row) HWY_ATTR {
      const Vec<double> deviation = own_mean.at(row) - mean.at(row);
      const Vec<double> weighted = own_count.at(row) * deviation;
      drift.add(row, weighted);
      squares.add(row, hn::MulAdd(weighted, deviation, own_squares.at(row)));
    });
  }
  // What rounding left in the mean is taken out again, so that equal elements have no variance.
  batch.for_each_vector([&](int64_t row) HWY_ATTR {
    const Vec<double> shift =
        hn::IfThenElseZero(hn::IsFinite(mean.at(row)), drift.at(row) / divisor(row));
    mean.add(row, shift);
    squares.set(row,
                max_or_second(splat(0.0), hn::NegMulAdd(shift, drift.at(row), squares.at(row))));
  });
  batch.write(count, 0);
  batch.write(mean, 1);
  batch.write(squares, 2);
}

void merge_rows(const Array& merged, const Array& parts, Summary kind) {
  const int64_t count = parts.size(0);
  const int64_t fields = merged.size(0);
  const int64_t rows = merged.numel() / fields;
  const int64_t batches = (rows + kBatchRows - 1) / kBatchRows;
  parallel_for(batches, grain_for(kBatchRows * count * fields), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBatchRows; first < end * kBatchRows; first += kBatchRows) {
      const Batch batch = {
          merged, parts, count, fields, rows, first, std::min(kBatchRows, rows - first)};
      if (kind == Summary::exponentials) {
        merge_exponentials(batch);
      } else if (kind == Summary::moments) {
        merge_moments(batch);
      } else {
        merge_sums(batch, 0);
      }
    }
  });
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {
static const bool registered = kernels::merge_rows.implement(Device::cpu, TESSERA_BEST(merge_rows));
}
#endif
