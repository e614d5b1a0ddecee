#include <dlfcn.h>
#include <sys/ioctl.h>
#include <tessera/mpi.h>
#include <tessera/run.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "collectives/checks.h"
#include "collectives/collective.h"
#include "collectives/crashes.h"
#include "collectives/dry_run.h"
#include "collectives/job.h"
#include "collectives/report.h"

namespace tessera {
namespace {

using comm::Job;

// How long a rank that has failed leaves it to another to end the job.
constexpr unsigned kDeferSeconds = 10;

constinit bool is_guest = false;
// A child that the program forks is no rank.
constinit pid_t process_of_rank = 0;
volatile std::sig_atomic_t has_had_sigterm = 0;

bool has_launcher() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMIX_RANK") != nullptr ||
         std::getenv("PMI_RANK") != nullptr;
}

int report(const std::optional<std::string>& failure) {
  if (!failure) return EXIT_SUCCESS;
  std::fflush(stdout);
  const std::string where =
      this_process.world_size > 1 ? fmt::format(" on rank {}", this_process.rank) : "";
  std::fputs(fmt::format("error{}: {}\n", where, *failure).c_str(), stderr);
  return EXIT_FAILURE;
}

// Open MPI 5's launcher drops what it has not yet read, or passed on, when it hears of an abort.
void let_launcher_print() {
  constexpr int kMostTurns = 20;
  constexpr useconds_t kTurn = 50'000;
  int unread = 0;
  for (int turn = 0; turn < kMostTurns; ++turn) {
    const bool is_read = ioctl(STDERR_FILENO, FIONREAD, &unread) != 0 || unread == 0;
    usleep(kTurn);
    if (is_read) return;
  }
}

// The other ranks may be anywhere, so only the launcher can stop them.
[[noreturn]] void end_job(const std::string& failure) {
  std::fflush(nullptr);
  bool speaks = true;
  if (Job* job = Job::current()) failure_of([&] { speaks = job->claim_last_word(); });
  if (!speaks) sleep(kDeferSeconds);
  report(failure);
  // Open MPI 4 would bury the message under a banner. Setting this from the start would also hide
  // what it says of its own failures. Other libraries, Open MPI 5 too, have no such symbol.
  if (void* is_quiet = dlsym(RTLD_DEFAULT, "orte_execute_quiet")) {
    *static_cast<bool*>(is_quiet) = true;
  } else {
    let_launcher_print();
  }
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

// The other ranks would wait for this one, and the launcher could not say why it has gone.
void on_early_exit(int status, void* /*unused*/) {
  if (Job::current() == nullptr || getpid() != process_of_rank) return;
  end_job(fmt::format("the program called exit({}) within `run`: return or throw instead", status));
}

// A guest may not end the job, so it makes the other ranks throw where they wait.
void leave(Job& job, const std::string& reason) {
  failure_of([&] { job.watch.condemn(reason); });
  job.abandon();
}

int run_alone(const std::function<void()>& program) {
  return report(failure_of([&] {
    comm::settle_alone();
    if (is_dry_run_asked_for()) start_dry_run_as_asked();
    run_with_report(program);
    check_before_read();
  }));
}

}  // namespace

int run(int argc, char** argv, const std::function<void()>& program) {
  int has_started = 0;
  MPI_Initialized(&has_started);
  if (has_started != 0) {
    return report(
        "MPI has been started before `run`: in a program that uses MPI itself, or runs "
        "several jobs, use `MpiGuest` from <tessera/mpi.h>");
  }
  const std::vector<int> crash_signals = comm::unhandled_crash_signals();
  if (!has_launcher() || is_dry_run_asked_for()) {
    comm::report_crashes(crash_signals);
    return run_alone(program);
  }

  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  comm::report_crashes(crash_signals);
  process_of_rank = getpid();
  on_exit(on_early_exit, nullptr);
  const std::optional<std::string> failure = failure_of([&] {
    Job::start(MPI_COMM_WORLD).settle();
    run_with_report(program);
    Job::current()->finish();
  });
  if (failure) end_job(*failure);
  MPI_Finalize();
  return EXIT_SUCCESS;
}

MpiGuest::MpiGuest(MPI_Comm communicator) : exceptions_(std::uncaught_exceptions()) {
  int has_started = 0;
  MPI_Initialized(&has_started);
  require(has_started != 0, "MpiGuest needs MPI_Init first; `tessera::run` does both");
  require(communicator != MPI_COMM_NULL, "MpiGuest was given MPI_COMM_NULL");
  Job& job = Job::start(communicator);
  try {
    job.settle();
  } catch (const std::exception& error) {
    leave(job, fmt::format("rank {} could not start: {}", rank(), error.what()));
    throw;
  }
  is_guest = true;
}

MpiGuest::~MpiGuest() noexcept(false) {
  is_guest = false;
  Job& job = *Job::current();
  if (std::uncaught_exceptions() > exceptions_) {
    leave(job, fmt::format("rank {} has left the job with an exception", rank()));
    return;
  }
  try {
    job.finish();
  } catch (const std::exception& error) {
    leave(job, error.what());
    throw;
  }
}

void barrier(CallSite site) {
  const CallerScope caller({"barrier", site});
  static const auto subject = std::make_shared<const comm::Subject>("all ranks of the job");
  comm::barrier_among(comm::world_group(), subject);
}

std::optional<std::string> failure_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

void restart_job() {
  if (Job::current() == nullptr) return;
  MPI_Comm communicator = Job::current()->communicator;
  Job::current()->abandon();
  Job::start(communicator).settle();
}

void set_timeout(double seconds) {
  require(seconds > 0, "a time-out must be a positive number of seconds, got {}", seconds);
  if (Job* job = Job::current()) job->watch.timeout_seconds = seconds;
}

bool stop_requested(CallSite site) {
  const CallerScope caller({"stop_requested", site});
  require(!is_guest, "stop_requested handles SIGTERM, which a guest leaves to its host program");
  [[maybe_unused]] static const auto before =
      std::signal(SIGTERM, [](int) { has_had_sigterm = 1; });
  static const auto subject = std::make_shared<const comm::Subject>("a vote of all ranks");
  return comm::fold_over_job(subject, has_had_sigterm, std::bit_or<>(), false) != 0;
}

void synchronize() {
  await_transfers();
  synchronize_devices();
}

CommStats comm_stats() { return comm::counted; }

void print_once(std::string_view text) {
  if (this_process.rank != 0 && !this_process.dry_run) return;
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace tessera
