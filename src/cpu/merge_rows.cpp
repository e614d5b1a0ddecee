#include <cmath>
#include <limits>

#include "src/array/kernels/rows.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

using kernels::Summary;
using std::int64_t;

// The summaries of one row. They are merged in f64, so that their number does not matter.
template <class T>
struct Parts {
  double at(int64_t part, int64_t field) const { return data[(part * fields + field) * rows]; }
  void put(int64_t field, double value) const { merged[field * rows] = static_cast<T>(value); }

  T* merged;
  const T* data;
  int64_t count;
  int64_t fields;
  int64_t rows;
};

template <class T>
void merge_sums(const Parts<T>& parts, int64_t first_field) {
  for (int64_t field = first_field; field < parts.fields; ++field) {
    double sum = 0;
    for (int64_t i = 0; i < parts.count; ++i) sum += parts.at(i, field);
    parts.put(field, sum);
  }
}

template <class T>
void merge_exponentials(const Parts<T>& parts) {
  double greatest = -std::numeric_limits<double>::infinity();
  for (int64_t i = 0; i < parts.count; ++i) greatest = std::max(greatest, parts.at(i, 0));
  double sum = 0;
  for (int64_t i = 0; i < parts.count; ++i) {
    const double own = parts.at(i, 0);
    sum += parts.at(i, 1) * (own == greatest ? 1 : std::exp(own - greatest));
  }
  parts.put(0, greatest);
  parts.put(1, sum);
  merge_sums(parts, 2);
}

template <class T>
void merge_moments(const Parts<T>& parts) {
  double count = 0;
  double total = 0;
  for (int64_t i = 0; i < parts.count; ++i) {
    count += parts.at(i, 0);
    total += parts.at(i, 0) * parts.at(i, 1);
  }
  const double share = count > 0 ? 1 / count : 0;
  const double mean = total * share;
  // What rounding left in the mean is taken out again, so that equal elements have no variance.
  double drift = 0;
  double between = 0;
  double within = 0;
  for (int64_t i = 0; i < parts.count; ++i) {
    const double deviation = parts.at(i, 1) - mean;
    drift += parts.at(i, 0) * deviation;
    between += parts.at(i, 0) * deviation * deviation;
    within += parts.at(i, 2);
  }
  parts.put(0, count);
  parts.put(1, std::isfinite(mean) ? mean + drift * share : mean);
  parts.put(2, within + std::max(between - drift * share * drift, 0.0));
}

template <class T>
void merge_all(const Array& merged, const Array& stacked, Summary kind) {
  const int64_t count = stacked.size(0);
  const int64_t fields = merged.size(0);
  const int64_t rows = merged.numel() / fields;
  parallel_for(rows, grain_for(16 * count), [&](int64_t begin, int64_t end) {
    Parts<T> parts = {merged.data<T>() + begin, stacked.data<T>() + begin, count, fields, rows};
    for (int64_t row = begin; row < end; ++row, ++parts.merged, ++parts.data) {
      if (kind == Summary::exponentials) {
        merge_exponentials(parts);
      } else if (kind == Summary::moments) {
        merge_moments(parts);
      } else {
        merge_sums(parts, 0);
      }
    }
  });
}

void merge_rows(const Array& merged, const Array& parts, Summary kind) {
  (merged.dtype() == f64 ? merge_all<double> : merge_all<float>)(merged, parts, kind);
}

const bool registered = kernels::merge_rows.implement(Device::cpu, merge_rows);

}  // namespace
}  // namespace tessera::cpu
