#include "src/array/kernels/losses.h"

#include "src/cpu/faults.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

using std::int64_t;

// Rows are taken so many at a time, to convert their values together.
constexpr int64_t kBatch = 512;
// A target's element is likely to miss the caches.
constexpr int64_t kCostOfRow = 8;

// Calls `visit(i, position, element)` for each of `count` rows from `first` whose target is here.
template <class Word, class Visit>
void for_each_target(int64_t first, int64_t count, kernels::Rows rows, kernels::RowData data,
                     const kernels::Targets& targets, const Visit& visit) {
  const int64_t* indices = targets.indices.data<int64_t>() + first;
  const int64_t ignored = targets.ignored, classes = targets.classes;
  const int64_t first_class = targets.first_class;
  int64_t inner = first % rows.inner;
  Word* outer = reinterpret_cast<Word*>(data.data) + first / rows.inner * data.outer_stride;
  for (int64_t i = 0; i < count; ++i, ++inner) {
    if (inner == rows.inner) {
      inner = 0;
      outer += data.outer_stride;
    }
    const int64_t target = indices[i];
    if (target == ignored) continue;
    if (target < 0 || target >= classes) {
      report_out_of_range(target, classes);
    } else if (const int64_t position = target - first_class;
               position >= 0 && position < rows.length) {
      visit(i, position, outer[position * data.stride + inner * data.inner_stride]);
    }
  }
}

// Calls `body(words, first, count)` for batches of rows, with room for an element of each.
template <class Body>
void for_each_batch(int64_t rows, DType dtype, const Body& body) {
  const auto run = [&]<class Word>(Word) {
    parallel_for(rows, grain_for(kCostOfRow), [&](int64_t begin, int64_t end) {
      alignas(64) Word words[kBatch];
      for (; begin < end; begin += kBatch) body(&words[0], begin, std::min(kBatch, end - begin));
    });
  };
  dtype == f64 ? run(0.0) : dtype == f32 ? run(0.0F) : run(std::uint16_t{});
}

template <class T>
void pick_as(const kernels::PickTargets& call) {
  const T* weights = call.weight.data<T>();
  const int64_t rows = call.rows.count();
  for_each_batch(rows, call.input.dtype,
                 [&]<class Word>(Word* words, int64_t first, int64_t count) {
                   T* picked = call.summary.data<T>() + first;
                   T* picked_weights = picked + rows;
                   T* is_counted = picked + 2 * rows;
                   std::fill_n(words, count, 0);
                   std::fill_n(picked_weights, count, 0);
                   std::fill_n(is_counted, count, 0);
                   for_each_target<Word>(first, count, call.rows, call.input, call.targets,
                                         [&](int64_t i, int64_t position, Word element) {
                                           words[i] = element;
                                           picked_weights[i] = weights ? weights[position] : 1;
                                           is_counted[i] = 1;
                                         });
                   read_run(picked, words, call.input.dtype, 1, count);
                 });
}

void pick_targets(const kernels::PickTargets& call) {
  (call.summary.dtype() == f64 ? pick_as<double> : pick_as<float>)(call);
}

void place_targets(const kernels::PlaceTargets& call) {
  const Array& values = call.values;
  const DType dtype = call.output.dtype;
  for_each_batch(call.rows.count(), dtype,
                 [&]<class Word>(Word* words, int64_t first, int64_t count) {
                   convert(words, dtype, values.data() + first * size_of(values.dtype()),
                           values.dtype(), count);
                   for_each_target<Word>(
                       first, count, call.rows, call.output, call.targets,
                       [&](int64_t i, int64_t /*position*/, Word& element) { element = words[i]; });
                 });
}

const bool registered = kernels::pick_targets.implement(Device::cpu, pick_targets) &&
                        kernels::place_targets.implement(Device::cpu, place_targets);

}  // namespace
}  // namespace tessera::cpu
