#pragma once

#include "src/array/kernels/elementwise.h"
#include "src/cpu/tile_program.h"
#include "src/cpu/tiling.h"

namespace tessera::cpu {

// A program and what it reads, as operands of a walk.
struct Binding {
  // Adds the program's sources to `walk`, which was made from `shape`.
  Binding(const expr::Program& program, const kernels::Feed& feed, const Shape& shape,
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
  Interpreter(const Binding& binding, Extent largest, int spare_count, bool prefetches);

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
  // What a load read last.
  struct Recent {
    const std::byte* data;
    Extent extent;
  };

  void run_prologue(std::byte* room);
  void compute(const Instruction& instruction, std::byte* out, std::int64_t count);
  void load(const Instruction& instruction, const TileCursor& tile, Extent extent, std::byte* out);
  void index(const Instruction& instruction, const TileCursor& tile, Extent extent, std::byte* out);
  const std::byte* spread(const Values& values, DType type, std::int64_t count);

  const Binding& binding_;
  const TileProgram& program_;
  std::int64_t capacity_;
  bool prefetches_;
  Values* values_;   // For each node.
  Recent* recents_;  // For each source.
  std::byte* room_;
  std::byte* own_spare_;
};

}  // namespace tessera::cpu
