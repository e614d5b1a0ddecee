#pragma once

#include "src/array/kernels/elementwise.h"
#include "src/cpu/tile_program.h"
#include "src/cpu/tiling.h"

namespace tessera::cpu {

// Whether its operands are likely to come from memory.
inline bool outgrows_caches(const Iteration& walk) {
  return walk.count() * walk.operands() >= 1 << 22;
}

// Longer tiles share out the cost of each instruction's call, but have to fit the first-level
// cache, which the tiles of many arrays never do. Shorter ones overlap computing with memory
// traffic better.
inline std::int64_t tile_elements(const TileProgram& program, const Iteration& walk) {
  const bool fits_if_shorter = program.body_room > 64 && walk.operands() < 10;
  return fits_if_shorter || outgrows_caches(walk) ? 512 : 1024;
}

// A program and what it reads, as operands of a walk.
struct Binding {
  // Adds the program's sources to `walk`, which was made from `shape`.
  Binding(const TileProgram& program, const kernels::Feed& feed, const Shape& shape,
          Iteration& walk);

  const TileProgram& program;
  const kernels::Feed& feed;
  int first_operand;
  // For each source: an index at the walk's start.
  SmallVector<std::int64_t, 12> first_indices;
};

// Runs a program on one tile after another, on one thread.
class Interpreter {
 public:
  // Besides its own room it keeps `spare_count` tiles, of the widest type, for its user.
  Interpreter(const Binding& binding, const Iteration& walk, Extent largest, int spare_count);

  // `targets` is null, or holds for each result null or a place where its padded values may be
  // made directly.
  void run(const TileCursor& tile, Extent extent, std::byte* const* targets);

  // A result of the last run, dense. It lasts until the next call.
  const std::byte* result(int index, std::int64_t count) {
    const Values& values = values_[program_.results[index].node];
    return values.stride == 1 ? values.data : spread(values, program_.results[index].type, count);
  }

  std::byte* spare(int index) const { return own_spare_ + (index + 1) * capacity_ * 8; }

 private:
  struct Input {
    Block first;
    const std::byte* storage_end;
    // The tile that was read last.
    const std::byte* recent_data;
    std::int64_t recent_rows;
    std::int64_t recent_count;
  };
  // Lines that a later tile will want.
  struct Wish {
    const std::byte* next;
    const std::byte* end;
  };

  void run_prologue(std::byte* room);
  void compute(const Instruction& instruction, std::byte* out, std::int64_t count);
  void load(const Instruction& instruction, const TileCursor& tile, Extent extent, std::byte* out);
  void prefetch(std::int64_t bytes);
  void index(const Instruction& instruction, const TileCursor& tile, Extent extent, std::byte* out);
  const std::byte* spread(const Values& values, DType type, std::int64_t count);

  const Binding& binding_;
  const TileProgram& program_;
  std::int64_t capacity_;
  bool prefetches_;
  Values* values_;  // For each node.
  Input* inputs_;   // For each source.
  Wish* wishes_;
  int wish_count_ = 0;
  std::int64_t bytes_wished_per_step_ = 0;
  std::byte* room_;
  std::byte* own_spare_;
};

}  // namespace tessera::cpu
