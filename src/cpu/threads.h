#pragma once

#include <algorithm>
#include <cstdint>

namespace tessera::cpu {

// The threads that a kernel may use: OMP_NUM_THREADS, or else this rank's share of the host's
// cores. It also becomes OpenMP's default for the calling thread, so call it before oneDNN or
// BLAS. Inside `parallel_for` it is 1.
int thread_count();

// Overrides that number. 0 goes back to it.
void set_thread_count(int count);

// The number of items, of `elements_each` cheap elements, that repays waking a thread.
constexpr std::int64_t grain_for(std::int64_t elements_each) {
  constexpr std::int64_t kElements = 32768;
  return elements_each >= kElements ? 1 : kElements / std::max<std::int64_t>(elements_each, 1);
}

namespace detail {
using RangeBody = void (*)(const void* closure, std::int64_t begin, std::int64_t end);
void split_range(std::int64_t count, std::int64_t grain, RangeBody body, const void* closure);
}  // namespace detail

// Calls `body(begin, end)` at most as often as there are threads, for ranges of at least `grain`
// items that tile [0, count). Where they are cut depends on the thread count, so results must not.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  if (count / 2 < grain) {
    if (count > 0) body(std::int64_t{0}, count);
    return;
  }
  detail::split_range(
      count, grain,
      [](const void* closure, std::int64_t begin, std::int64_t end) {
        (*static_cast<const Body*>(closure))(begin, end);
      },
      &body);
}

}  // namespace tessera::cpu
