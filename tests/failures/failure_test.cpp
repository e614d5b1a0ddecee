#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "tests/support/catch.h"

using tessera::test::Mentions;

namespace {

// Later versions print a banner that a program cannot turn off.
constexpr bool kHasQuietAbort = OMPI_MAJOR_VERSION < 5;

bool is_running(int process) {
  std::ifstream file(fmt::format("/proc/{}/stat", process));
  std::string id, name, state;
  return file >> id >> name >> state && state != "Z";
}

struct Outcome {
  int count(const std::string& part) const {
    int found = 0;
    for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
    return found;
  }

  int status = 0;
  std::string text;
};

// Runs a job to its end, and checks that it leaves no process. With 0 ranks there is no launcher.
Outcome launch(int ranks, const std::string& job, const std::string& environment = "") {
  const std::string launcher = ranks == 0 ? "" : fmt::format("'{}' {}", TESSERA_LAUNCH, ranks);
  std::FILE* pipe = popen(fmt::format("env {} timeout 60 {} '{}' --job {} 2>&1 </dev/null",
                                      environment, launcher, TESSERA_SELF, job)
                              .c_str(),
                          "r");
  Outcome outcome;
  std::vector<int> processes;
  char line[4096];
  while (std::fgets(line, sizeof(line), pipe) != nullptr) {
    if (int process = 0; std::sscanf(line, "process %d", &process) == 1) {
      processes.push_back(process);
    } else {
      outcome.text += line;
    }
  }
  const int status = pclose(pipe);
  outcome.status = WEXITSTATUS(status);
  for (const int process : processes) {
    for (int tries = 0; tries < 100 && is_running(process); ++tries) usleep(20000);
    CHECK(!is_running(process));
  }
  return outcome;
}

// What a job printed that ended with one error and no word from MPI.
std::string error_of(int ranks, const std::string& job, const std::string& environment = "") {
  const Outcome outcome = launch(ranks, job, environment);
  INFO(outcome.text);
  CHECK(outcome.status == 1);
  CHECK(outcome.text.starts_with("error"));
  CHECK(outcome.count("\nerror") == 0);
  if (kHasQuietAbort) CHECK(outcome.count("MPI_") == 0);
  return outcome.text;
}

const char* const kSharedMemory = "TESSERA_SHARED_MEMORY=1";
const char* const kMessages = "TESSERA_SHARED_MEMORY=0";

}  // namespace

TEST_CASE("a sound job prints its own lines and nothing else, however late a rank is") {
  CHECK(launch(0, "fine").text == "sum 6\n");
  const Outcome late = launch(3, "late", GENERATE(kSharedMemory, kMessages));
  CHECK(late.text == "sum 6\n");
  CHECK(late.status == 0);
}

TEST_CASE("debug logs name the rank, the call and its line") {
  const Outcome outcome = launch(2, "fine", "SPDLOG_LEVEL=debug");
  CHECK(outcome.count("[rank 1] item at jobs.cpp:") == 1);
}

TEST_CASE("an exception on one rank or on all is printed once") {
  const char* environment = GENERATE(kSharedMemory, kMessages);
  CHECK(error_of(3, "one_throws", environment).starts_with("error on rank 1: the disk is full\n"));
  CHECK_THAT(error_of(4, "all_throw", environment), Mentions("needs 7 ranks"));
}

TEST_CASE("bad settings and unread faults end the job") {
  CHECK_THAT(error_of(0, "all_throw"), Mentions("needs 7 ranks"));
  CHECK_THAT(error_of(2, "fine", "TESSERA_TIMEOUT=soon"), Mentions("TESSERA_TIMEOUT"));
  CHECK_THAT(error_of(2, "fine", "TESSERA_TOPOLOGY=absent.json"), Mentions("absent.json"));
  CHECK_THAT(error_of(2, "unread_fault"), Mentions("divided by zero"));
}

TEST_CASE("a killed rank ends the job") {
  const Outcome outcome = launch(2, "killed");
  CHECK(outcome.status == 128 + 9);
  CHECK(outcome.count("signal 9") == 1);
}

TEST_CASE("ranks that disagree are named with their calls") {
  const char* environment = GENERATE(kSharedMemory, kMessages);
  CHECK_THAT(error_of(2, "other_order", environment), Mentions("rank 0: item at jobs.cpp:") &&
                                                          Mentions("rank 1: item at jobs.cpp:") &&
                                                          Mentions("another order"));
  CHECK_THAT(error_of(2, "other_shape", environment),
             Mentions("f32[100000]:S0") && Mentions("f32[100002]:S0"));
  CHECK_THAT(error_of(3, "lone", environment),
             Mentions("rank 0: full_tensor at jobs.cpp:") && Mentions("the end of the program"));
}

TEST_CASE("different seeds are an error") {
  CHECK_THAT(error_of(2, "other_seed"), Mentions("seeds that differ"));
}

TEST_CASE("messages that nobody receives are an error") {
  // On nine ranks, these two do not meet in the last exchange's tree.
  CHECK_THAT(error_of(9, "never_received", kMessages), Mentions("rank 0: send at jobs.cpp:"));
  CHECK_THAT(error_of(2, "far_ahead", kMessages), Mentions("rank 1: receive at jobs.cpp:"));
}

TEST_CASE("ranks that wait in a ring are all named") {
  CHECK_THAT(error_of(3, "ring"), Mentions("rank 0 waits for rank 1 in receive at jobs.cpp:") &&
                                      Mentions("rank 1 waits for rank 2") &&
                                      Mentions("rank 2 waits for rank 0"));
}

TEST_CASE("at the time-out the others name the late rank") {
  CHECK_THAT(error_of(3, "too_late", GENERATE(kSharedMemory, kMessages)),
             Mentions("0.5 s for rank 1 in full_tensor at jobs.cpp:") && Mentions("in epilogue") &&
                 Mentions("rank 1 does not answer") && Mentions("last met in barrier"));
}

TEST_CASE("SIGTERM to one rank stops all at the same step") {
  const Outcome outcome = launch(3, "terminated");
  CHECK(outcome.text == "saved\n");
  CHECK(outcome.status == 0);
}

TEST_CASE("a guest works on its own communicator, and throws rather than aborts") {
  const Outcome sound = launch(4, "guest");
  CHECK(sound.count("2 ranks sum to 6") == 4);
  CHECK(sound.status == 0);

  const Outcome failed = launch(4, "guest_throws");
  INFO(failed.text);
  CHECK(failed.count("rank 2 caught: the disk is full") == 1);
  CHECK(failed.count("rank 1 has left the job") == 1);
  CHECK(failed.count("2 ranks sum to 6") == 3);
  CHECK(failed.status == 0);

  const Outcome unstarted = launch(4, "guest_cannot_start");
  CHECK(unstarted.count("rank 0 caught: rank 1 could not start: TESSERA_TIMEOUT") == 1);
  CHECK(unstarted.count("2 ranks sum to 6") == 3);
}
