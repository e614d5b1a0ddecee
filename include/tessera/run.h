#pragma once

#include <tessera/call_site.h>
#include <tessera/device.h>

#include <cstdint>
#include <functional>
#include <string_view>

namespace tessera {

/// Runs `program` as one rank of the job and returns the exit status for `main`. An exception on
/// any rank ends the job with its message, printed once. Without `mpirun` the job is this process.
int run(int argc, char** argv, const std::function<void()>& program);

/// Waits until every rank of the job has called it.
void barrier(CallSite site = CallSite::here());

/// How long a rank waits for a late one before it names it and throws. The default is 600 seconds,
/// or the value of `TESSERA_TIMEOUT`.
void set_timeout(double seconds);

/// Whether any rank has had SIGTERM since the first call, which starts to listen for it. All ranks
/// call it and get one answer, so that a loop can save and stop at the same step. It is not
/// counted.
bool stop_requested(CallSite site = CallSite::here());

/// Waits until this rank's devices have finished the work given to them.
void synchronize();

/// What this rank has exchanged since the job began. Subtract two readings to measure a span.
struct CommStats {
  std::int64_t collectives = 0;
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;

  friend CommStats operator-(const CommStats& a, const CommStats& b) {
    return {a.collectives - b.collectives, a.bytes_sent - b.bytes_sent,
            a.bytes_received - b.bytes_received};
  }
};

/// This rank's counters. Bytes are those of tensors and summaries, without headers.
CommStats comm_stats();

/// Writes `text` to standard output on rank 0 alone.
void print_once(std::string_view text);

/// Formats on every rank, since reading a sharded tensor takes them all, and prints one line once.
template <class... Args>
void println(fmt::format_string<Args...> format, const Args&... args) {
  print_once(fmt::vformat(format, fmt::make_format_args(args...)) + '\n');
}

}  // namespace tessera
