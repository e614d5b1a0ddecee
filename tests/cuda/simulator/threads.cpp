// Jumping between stacks is just what the checked `longjmp` forbids.
#undef _FORTIFY_SOURCE

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstring>

#include "tests/cuda/simulator/device.h"

// Each thread of a block is a fiber, which runs until it must wait for others. The warps, and the
// threads in them, take their turns forwards in one block and backwards in the next, so that a
// missing barrier shows whichever way the data flows.
namespace simulator {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr std::size_t kMostArgumentBytes = 32764;

enum class Stop { shuffle, barrier, end };

struct Fiber {
  std::jmp_buf resume;
  Stop stop;
  // Shuffles alternate between two offers, since a thread may reach the next before another reads.
  Offer offered[2];
  unsigned shuffles;
};

// What any thread may touch, besides device memory.
struct Private {
  unsigned thread, block, block_threads, grid_blocks;
  alignas(16) char args[kMostArgumentBytes];
  alignas(16) char stacks[kMostThreads][(32 << 10) + 64];
} own;

Fiber fibers[kMostThreads];
unsigned started_fibers = 0;
std::jmp_buf scheduler;
const Kernel* running = nullptr;
bool is_backwards = false;

[[noreturn]] void refuse_thread(const std::string& what) {
  refuse(running->name + ", block " + std::to_string(own.block) + ", thread " +
         std::to_string(own.thread) + ": " + what);
}

[[gnu::noinline]] void switch_context(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void wait_at(Stop stop) {
  fibers[own.thread].stop = stop;
  switch_context(fibers[own.thread].resume, scheduler);
}

[[noreturn]] void run_fiber() {
  while (true) {
    wait_at(Stop::end);
    running->thread(own.args);
  }
}

[[gnu::noinline]] void start_fiber() {
  own.thread = started_fibers++;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {own.stacks[own.thread], 0, sizeof(own.stacks[0])};
  makecontext(&context, run_fiber, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned in_turn(unsigned turn, unsigned count) { return is_backwards ? count - 1 - turn : turn; }

// Runs a warp to its next barrier or its end.
Stop run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kWarp;
  do {
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      own.thread = warp * kWarp + in_turn(turn, kWarp);
      switch_context(scheduler, fibers[own.thread].resume);
    }
    if (std::any_of(lanes, lanes + kWarp, [&](Fiber& lane) { return lane.stop != lanes->stop; })) {
      refuse_thread("only a part of the warp reached a shuffle or a barrier");
    }
  } while (lanes->stop == Stop::shuffle);
  return lanes->stop;
}

void run_block() {
  const unsigned warps = own.block_threads / kWarp;
  for (unsigned ended = 0; ended < warps;) {
    for (unsigned turn = 0; turn < warps; ++turn)
      ended += run_warp(in_turn(turn, warps)) == Stop::end;
    if (ended % warps != 0) refuse_thread("only a part of the block reached a barrier");
  }
}

void check_access(std::uintptr_t address, std::size_t bytes) {
  const auto* first = reinterpret_cast<const void*>(address);
  if (address - reinterpret_cast<std::uintptr_t>(&own) < sizeof(own)) return;
  if (address >= running->image_begin && address < running->image_end) return;
  if (is_allocated(first, bytes) || is_mapped(first, bytes)) return;
  refuse_thread("an access of " + std::to_string(bytes) + " bytes is outside device memory");
}

}  // namespace

unsigned offer_to_warp(const Offer& words) {
  Fiber& fiber = fibers[own.thread];
  fiber.offered[++fiber.shuffles % 2] = words;
  wait_at(Stop::shuffle);
  return own.thread % kWarp;
}

const Offer& offer_of(unsigned lane) {
  return fibers[own.thread / kWarp * kWarp + lane].offered[fibers[own.thread].shuffles % 2];
}

void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, const void* args) {
  expect(blocks > 0 && blocks < 1u << 31, "a grid has 1 to 2^31 - 1 blocks");
  expect(
      threads > 0 && threads <= std::min(kernel.most_threads, kMostThreads) && threads % kWarp == 0,
      "a block has whole warps, within its kernel's launch bounds");
  expect(kernel.argument_bytes <= kMostArgumentBytes, "a kernel has too many arguments");
  running = &kernel;
  while (started_fibers < threads) start_fiber();
  std::memcpy(own.args, args, kernel.argument_bytes);
  own.block_threads = threads;
  own.grid_blocks = blocks;
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].shuffles = 0;
  const DeviceAccess access;
  const MappedAccess mapped_access;
  for (own.block = 0; own.block < blocks; ++own.block) {
    run_block();
    is_backwards = !is_backwards;
  }
}

// What `builtins.inc` declares, and what the compiler's address checks call.
extern "C" {

const unsigned* simulator_position() { return &own.thread; }

void simulator_barrier() { wait_at(Stop::barrier); }

std::uint32_t simulator_shuffle(std::uint32_t mask, std::uint32_t value, unsigned lane) {
  if (mask != 0xffffffff) refuse_thread("the simulator shuffles whole warps only");
  offer_to_warp({value});
  return offer_of(lane % kWarp)[0];
}

#define CHECK_ACCESSES_OF(bytes)                                                    \
  void __asan_load##bytes##_noabort(std::uintptr_t at) { check_access(at, bytes); } \
  void __asan_store##bytes##_noabort(std::uintptr_t at) { check_access(at, bytes); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(std::uintptr_t at, std::size_t bytes) { check_access(at, bytes); }
void __asan_storeN_noabort(std::uintptr_t at, std::size_t bytes) { check_access(at, bytes); }
void __asan_handle_no_return() {}
}

}  // namespace simulator
