#pragma once

#include <vector>

#include "src/cpu/steps.h"
#include "src/expr/program.h"

namespace tessera::cpu {

// Computes one node for one tile.
struct Instruction {
  enum class Kind : std::uint8_t { step, load, index, cast, scalar, constant };

  Kind kind = Kind::step;
  DType type = f32;
  DType stored = f32;   // What a cast rounds to,
  DType from = f32;     // and the type of its argument.
  bool copies = false;  // Whether a load must outlast a write to its array.
  int node = 0;
  std::array<int, 3> args = {};  // Nodes. Those that are unused repeat the first.
  int slot = 0;     // Of a scalar. For a load or an index, its place in `TileProgram::sources`.
  int result = -1;  // A result that is this node, unconverted.
  // Where its values go: bytes for each element of a tile, into the workspace.
  std::int64_t room = 0;
  Step step = nullptr;
  Scalar value;
};

// A program as the CPU runs it.
struct TileProgram {
  explicit TileProgram(const expr::Program& program);

  // A load or an index, which is an operand of the walk.
  struct Source {
    bool is_load = true;
    int slot = 0;
    int last_use = 0;  // In `body`.
  };
  struct Result {
    int node = 0;
    DType type = f32;
    int made_at = 0;  // In `body`.
  };

  // What depends on constants and scalars alone, and so runs once, on `kStepWidth` elements.
  std::vector<Instruction> prologue;
  std::vector<Instruction> body;
  std::vector<Source> sources;
  std::vector<Result> results;
  int node_count = 0;
  // Bytes of workspace for each element.
  std::int64_t prologue_room = 0;
  std::int64_t body_room = 0;
  // Roughly how many additions an element costs.
  std::int64_t cost = 0;
  // Where the one result is the square of an f32 that was widened to f64: the program of that f32.
  std::unique_ptr<const TileProgram> root;
};

}  // namespace tessera::cpu
