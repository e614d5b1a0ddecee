#include "collectives/crashes.h"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>

#include "collectives/job.h"

namespace tessera::comm {
namespace {

// How long a rank leaves it to another to report, before it dies too.
constexpr unsigned kDeferSeconds = 2;

struct Crash {
  int signal;
  const char* name;
};
constexpr Crash kCrashes[] = {{SIGSEGV, "SIGSEGV (a bad memory access)"},
                              {SIGBUS, "SIGBUS (an access to memory that is gone)"},
                              {SIGFPE, "SIGFPE (an integer divided by zero)"},
                              {SIGILL, "SIGILL (an illegal instruction)"},
                              {SIGABRT, "SIGABRT (a call of abort)"}};

constinit pid_t process_of_rank = 0;

// The heap may be broken, so nothing here allocates.
template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  std::array<char, 512> text;
  const char* end =
      fmt::format_to_n(text.data(), text.size(), format, std::forward<Args>(args)...).out;
  [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), end - text.data());
}

void describe(int signal) {
  say("error");
  if (this_process.world_size > 1) say(" on rank {}", this_process.rank);
  for (const Crash& crash : kCrashes) {
    if (crash.signal == signal) say(": crashed with {}", crash.name);
  }
  const Caller& caller = current_caller();
  if (!caller.op.empty()) say(" in {}{}", caller.is_backward ? "the gradient of " : "", caller.op);
  if (caller.site.file != nullptr) say(" at {}:{}", basename(caller.site.file), caller.site.line);
  say("\n");

  // The handler's own are of no use.
  constexpr int kOwnFrames = 2;
  std::array<void*, 32> frames;
  const int count = backtrace(frames.data(), frames.size());
  backtrace_symbols_fd(frames.data() + kOwnFrames, count - kOwnFrames, STDERR_FILENO);
}

void report(int signal) {
  static constinit std::atomic<bool> has_crashed = false;
  Job* job = Job::current();
  if (!has_crashed.exchange(true) && (job == nullptr || job->claim_last_word_on_host())) {
    describe(signal);
  } else {
    sleep(kDeferSeconds);
  }
}

void on_crash(int signal) {
  // A child that the program forks is no rank, and does not have the job's shared memory.
  if (getpid() == process_of_rank) report(signal);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

std::vector<int> unhandled_crash_signals() {
  std::vector<int> signals;
  for (const Crash& crash : kCrashes) {
    struct sigaction action = {};
    sigaction(crash.signal, nullptr, &action);
    if (action.sa_handler == SIG_DFL) signals.push_back(crash.signal);
  }
  return signals;
}

void report_crashes(const std::vector<int>& signals) {
  process_of_rank = getpid();
  // Its first call loads a library.
  void* frame = nullptr;
  backtrace(&frame, 1);

  // The crash may be that the stack is full.
  static std::array<char, 1 << 16> spare;
  stack_t stack = {};
  if (sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) != 0) {
    stack = {.ss_sp = spare.data(), .ss_flags = 0, .ss_size = spare.size()};
    sigaltstack(&stack, nullptr);
  }
  struct sigaction action = {};
  action.sa_handler = on_crash;
  action.sa_flags = SA_ONSTACK;
  for (const int signal : signals) sigaction(signal, &action, nullptr);
}

}  // namespace tessera::comm
