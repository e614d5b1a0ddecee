// The jobs that the tests launch: `test_failures --job NAME`.
#include <tessera/mpi.h>
#include <tessera/tessera.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <map>

#include "tests/support/catch.h"

using namespace tessera;

namespace {

Mesh line() { return Mesh({{"x", world_size()}}, Device::cpu); }
Tensor shards(std::int64_t size) { return ones({size}, {line(), {Shard(0)}}); }
void never_return() { sleep(100); }

const std::map<std::string, void (*)()> kJobs = {
    {"fine", [] { println("sum {}", sum(shards(6)).item<int>()); }},
    {"one_throws",
     [] {
       if (rank() == 0) never_return();
       require(rank() != 1, "the disk is full");
       barrier();
     }},
    {"all_throw",
     [] {
       Mesh({{"x", 7}});
     }},
    {"killed",
     [] {
       if (rank() == 1) std::raise(SIGKILL);
       barrier();
     }},
    {"unread_fault",
     [] {
       if (rank() == 1) div(tensor({1}), tensor({0}), {.rounding_mode = "trunc"});
     }},
    {"other_order",
     [] {
       const Tensor a = sum(shards(4));
       const Tensor b = sum(shards(4) * 10);
       if (rank() == 0) a.item<float>();
       b.item<float>();
       if (rank() == 1) a.item<float>();
     }},
    {"other_shape", [] { full_tensor(shards(rank() == 0 ? 100000 : 100002)); }},
    {"other_seed",
     [] {
       manual_seed(rank());
       full_tensor(randn({4}, {line(), {Shard(0)}}));
     }},
    {"lone",
     [] {
       const Tensor x = shards(4);
       if (rank() == 0) full_tensor(x);
     }},
    {"never_received",
     [] {
       if (rank() == 0) send(ones({1}).to(Device::cpu), line(), "x", world_size() - 2);
     }},
    {"far_ahead",
     [] {
       for (int i = 0; i < 100; ++i) {
         if (rank() == 0) send(ones({1}).to(Device::cpu), line(), "x", 1);
         if (rank() == 1) receive({2}, f32, line(), "x", 0);
       }
     }},
    {"ring",
     [] {
       receive({1}, f32, line(), "x", (rank() + 1) % 3);
       send(ones({1}).to(Device::cpu), line(), "x", (rank() + 2) % 3);
     }},
    {"late",
     [] {
       if (rank() == 1) usleep(1300000);
       println("sum {}", sum(shards(6)).item<int>());
     }},
    {"too_late",
     [] {
       barrier();
       set_timeout(0.5);
       if (rank() == 1) never_return();
       const Scope scope("epilogue");
       full_tensor(shards(6));
     }},
    {"terminated",
     [] {
       int step = 0;
       for (; !stop_requested(); ++step) {
         if (rank() == 1 && step == 3) std::raise(SIGTERM);
       }
       require(step == 4, "stopped at step {}", step);
       println("saved");
     }},
};

// The host program uses MPI before and after, and gives Tessera each half of its ranks in turn.
int host_a_guest(const std::string& name) {
  MPI_Init(nullptr, nullptr);
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, own % 2, 0, &half);
  for (int turn = 0; turn < 2; ++turn) {
    const bool goes_wrong = own == 2 && turn == 0;
    setenv("TESSERA_TIMEOUT", goes_wrong && name == "guest_cannot_start" ? "soon" : "30", 1);
    try {
      const MpiGuest guest(half);
      require(!(goes_wrong && name == "guest_throws"), "the disk is full");
      println("{} ranks sum to {}", world_size(), sum(shards(6)).item<int>());
    } catch (const Error& error) {
      std::printf("rank %d caught: %s\n", own, error.what());
    }
  }
  MPI_Comm_free(&half);
  return MPI_Finalize();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 || std::string(argv[1]) != "--job") return test::run_tests(argc, argv);
  const std::string name = argv[2];
  std::printf("process %d\n", getpid());
  std::fflush(stdout);
  if (name.starts_with("guest")) return host_a_guest(name);
  return run(argc, argv, kJobs.at(name));
}
