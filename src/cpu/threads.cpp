#include "src/cpu/threads.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>

#include "src/layout/process.h"

namespace tessera::cpu {
namespace {

std::atomic<int> requested_count = 0;

cpu_set_t cores_of(pid_t process) {
  cpu_set_t cores;
  if (sched_getaffinity(process, sizeof(cores), &cores) != 0) CPU_ZERO(&cores);
  return cores;
}

// The launcher's cores are the job's. A rank that it has pinned keeps to its own.
int share_of_cores(int ranks_on_host) {
  const cpu_set_t own = cores_of(0);
  cpu_set_t job = cores_of(getppid());
  CPU_OR(&job, &job, &own);
  return std::max(1, std::min(CPU_COUNT(&own), CPU_COUNT(&job) / ranks_on_host));
}

int default_count() {
  static const bool is_set_by_user = std::getenv("OMP_NUM_THREADS") != nullptr;
  static const int users_count = omp_get_max_threads();
  if (is_set_by_user) return users_count;
  // A kernel may run before the job starts and learns its size.
  thread_local int ranks_on_host = 0;
  thread_local int share = 1;
  if (ranks_on_host != this_process.local_size) {
    ranks_on_host = this_process.local_size;
    share = share_of_cores(ranks_on_host);
  }
  return share;
}

using Clock = std::chrono::steady_clock;

// A team waits for each of its threads, and one that has lost its core to another process comes a
// whole time slice late. After such a stall the caller works alone for a while, and for longer each
// time that the stalls go on.
class Stalls {
 public:
  // Far more than waking a thread takes.
  static constexpr Clock::duration kShortest = std::chrono::milliseconds(1);

  bool are_likely(Clock::time_point now) const { return now < pause_end_; }

  // `work` is what the parts took together, and so about what one thread would have needed.
  void note_team(Clock::time_point start, Clock::duration work) {
    const Clock::time_point end = Clock::now();
    const Clock::duration lost = end - start - work;
    if (lost < kShortest) return;
    const bool go_on = start - pause_end_ < 4 * lost;
    pause_ = std::min(go_on ? std::max(4 * pause_, lost) : lost, kLongestPause);
    pause_end_ = end + pause_;
  }

 private:
  static constexpr Clock::duration kLongestPause = std::chrono::milliseconds(200);

  Clock::duration pause_ = {};
  Clock::time_point pause_end_;
};

}  // namespace

int thread_count() {
  if (omp_in_parallel()) return 1;
  const int by_default = default_count();
  const int requested = requested_count.load(std::memory_order_relaxed);
  const int count = requested > 0 ? requested : by_default;
  if (omp_get_max_threads() != count) omp_set_num_threads(count);
  return count;
}

void set_thread_count(int count) { requested_count = count; }

void detail::split_range(std::int64_t count, std::int64_t grain, RangeBody body,
                         const void* closure) {
  const int threads = thread_count();
  const std::int64_t parts =
      std::min<std::int64_t>(threads, count / std::max<std::int64_t>(grain, 1));
  if (parts <= 1) return body(closure, 0, count);

  const auto run_part = [&](std::int64_t part) {
    body(closure, count * part / parts, count * (part + 1) / parts);
  };
  thread_local Stalls stalls;
  const Clock::time_point start = Clock::now();
  Clock::time_point now = start;
  // Work that turns out to be long is worth a stall.
  std::int64_t first = 0;
  for (; stalls.are_likely(now) && now - start < Stalls::kShortest; now = Clock::now()) {
    run_part(first++);
    if (first == parts - 1) return run_part(first);
  }

  std::exception_ptr failure;
  Clock::rep work = 0;
  // The whole team starts even for fewer parts: libgomp ends the threads that a team leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(threads) reduction(+ : work)
  for (std::int64_t part = first; part < parts; ++part) {
    const Clock::time_point began = Clock::now();
    try {
      run_part(part);
    } catch (...) {
#pragma omp critical(tessera_failure)
      failure = std::current_exception();
    }
    work += (Clock::now() - began).count();
  }
  stalls.note_team(now, Clock::duration(work));
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tessera::cpu
