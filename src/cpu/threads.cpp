#include "src/cpu/threads.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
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

  std::exception_ptr failure;
  // The whole team starts even for fewer parts: libgomp ends the threads that a team leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (std::int64_t part = 0; part < parts; ++part) {
    try {
      body(closure, count * part / parts, count * (part + 1) / parts);
    } catch (...) {
#pragma omp critical(tessera_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tessera::cpu
