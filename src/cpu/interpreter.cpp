#include "src/cpu/interpreter.h"

#include <limits>
#include <utility>
#include <vector>

#include "src/cpu/runs.h"

namespace tessera::cpu {
namespace {

using Kind = Instruction::Kind;

constexpr std::int64_t kCacheLine = 64;
constexpr std::int64_t kTilesAhead = 4;
constexpr int kToSecondLevel = 2;

constexpr std::int64_t in_whole_lines(std::int64_t bytes) {
  return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
}

// Valid until this thread asks again.
std::byte* workspace(std::int64_t bytes) {
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  std::vector<Line>& own = lines;
  if (std::ssize(own) * kCacheLine < bytes) [[unlikely]]
    own.resize(bytes / kCacheLine + 1);
  return own.front().bytes;
}

template <class T>
void fill_uniform(std::byte* out, T value) {
  std::fill_n(reinterpret_cast<T*>(out), kStepWidth, value);
}

void fill_uniform(std::byte* out, DType type, const Scalar& value) {
  switch (type) {
    case f32:
      return fill_uniform(out, value.as<float>());
    case f64:
      return fill_uniform(out, value.as<double>());
    case i64:
      return fill_uniform(out, value.as<std::int64_t>());
    default:
      return fill_uniform(out, value.as<bool>());
  }
}

}  // namespace

Binding::Binding(const TileProgram& program, const kernels::Feed& feed, const Shape& shape,
                 Iteration& walk)
    : program(program), feed(feed), first_operand(walk.operands()) {
  for (const TileProgram::Source& source : program.sources) {
    if (source.is_load) walk.add(*feed.arrays[source.slot]);
    first_indices.push_back(source.is_load ? 0 : walk.add_index(source.slot, shape, feed.window));
  }
}

Interpreter::Interpreter(const Binding& binding, const Iteration& walk, Extent largest,
                         int spare_count)
    : binding_(binding),
      program_(binding.program),
      capacity_(padded(largest.count())),
      prefetches_(program_.cost > 0 && outgrows_caches(walk)) {
  const std::int64_t sources = std::ssize(program_.sources);
  const std::int64_t tables = in_whole_lines(program_.node_count * sizeof(Values) +
                                             sources * (sizeof(Input) + sizeof(Wish)));
  const std::int64_t uniforms = in_whole_lines(program_.prologue_room * kStepWidth);
  const std::int64_t tiles = in_whole_lines(program_.body_room * capacity_);
  std::byte* start = workspace(tables + uniforms + tiles + (spare_count + 1) * capacity_ * 8);
  values_ = reinterpret_cast<Values*>(start);
  inputs_ = reinterpret_cast<Input*>(values_ + program_.node_count);
  wishes_ = reinterpret_cast<Wish*>(inputs_ + sources);
  room_ = start + tables + uniforms;
  own_spare_ = room_ + tiles;

  for (int i = 0; i < sources; ++i) {
    if (!program_.sources[i].is_load) continue;
    const Array& array = *binding.feed.arrays[program_.sources[i].slot];
    inputs_[i] = {first_tile(walk, binding.first_operand + i, array),
                  array.storage()->data() + array.storage()->bytes(), nullptr, 0, 0};
    bytes_wished_per_step_ += capacity_ * size_of(array.dtype());
  }
  if (prefetches_)
    bytes_wished_per_step_ /= std::max<std::int64_t>(1, std::ssize(program_.body) - sources);
  run_prologue(start + tables);
}

void Interpreter::run_prologue(std::byte* room) {
  for (const Instruction& instruction : program_.prologue) {
    std::byte* out = room + instruction.room * kStepWidth;
    if (instruction.kind == Kind::scalar) {
      fill_uniform(out, instruction.type, binding_.feed.scalars[instruction.slot]);
    } else if (instruction.kind == Kind::constant) {
      fill_uniform(out, instruction.type, instruction.value);
    } else {
      compute(instruction, out, kStepWidth);
    }
    values_[instruction.node] = {out, 0};
  }
}

inline void Interpreter::compute(const Instruction& instruction, std::byte* out,
                                 std::int64_t count) {
  const auto [a, b, c] = instruction.args;
  if (instruction.kind == Kind::step) {
    instruction.step(out, values_[a], values_[b], values_[c], count);
  } else if (instruction.stored == instruction.type) {
    convert(out, instruction.type, values_[a].data, instruction.from, count);
  } else {
    convert(own_spare_, instruction.stored, values_[a].data, instruction.from, count);
    convert(out, instruction.type, own_spare_, instruction.stored, count);
  }
}

inline void Interpreter::load(const Instruction& instruction, const TileCursor& tile, Extent extent,
                              std::byte* out) {
  Input& input = inputs_[instruction.slot];
  const Block block = tile.block(binding_.first_operand + instruction.slot, input.first);
  const std::byte* previous = std::exchange(input.recent_data, block.data);
  if (block.data == previous && extent.rows == input.recent_rows &&
      extent.count() == input.recent_count) {
    return;
  }
  input.recent_rows = extent.rows;
  input.recent_count = extent.count();

  const bool is_dense = block.is_dense(extent);
  const std::int64_t bytes = padded(extent.count()) * size_of(block.dtype);
  if (prefetches_ && is_dense && previous != nullptr) {
    // Later tiles are most likely as far apart as this one and the last.
    const std::byte* next = block.data + (block.data - previous) * kTilesAhead;
    wishes_[wish_count_++] = {next, next + bytes};
  }

  Values& values = values_[instruction.node];
  if (is_dense && block.dtype == instruction.type && !instruction.copies &&
      block.data + bytes <= input.storage_end) {
    values = {block.data, 1};
  } else if (block.column_stride == 0 && block.is_one_run(extent)) {
    read_run(out, instruction.type, block.data, block.dtype, 0, kStepWidth);
    values = {out, 0};
  } else {
    read_block(out, instruction.type, block, extent, own_spare_);
    values = {out, 1};
  }
}

// A few lines after each step keep memory busy all the time. All at once, they would stall.
inline void Interpreter::prefetch(std::int64_t bytes) {
  while (wish_count_ > 0 && bytes > 0) {
    Wish& wish = wishes_[wish_count_ - 1];
    const std::byte* line = wish.next;
    const std::byte* stop = line + std::min(bytes, wish.end - line);
    for (; line < stop; line += kCacheLine) __builtin_prefetch(line, 0, kToSecondLevel);
    bytes -= line - wish.next;
    wish.next = line;
    if (line >= wish.end) --wish_count_;
  }
}

void Interpreter::index(const Instruction& instruction, const TileCursor& tile, Extent extent,
                        std::byte* out) {
  const int operand = binding_.first_operand + instruction.slot;
  const std::int64_t first = binding_.first_indices[instruction.slot] + tile.offset(operand);
  const std::int64_t row_stride = tile.walk().stride(operand, 1);
  const std::int64_t column_stride = tile.walk().stride(operand, 0);
  if (column_stride == 0 && (extent.rows == 1 || row_stride == 0)) {
    fill_uniform(out, first);
    values_[instruction.node] = {out, 0};
    return;
  }
  auto* next = reinterpret_cast<std::int64_t*>(out);
  for (std::int64_t row = 0; row < extent.rows; ++row, next += extent.columns) {
#pragma omp simd
    for (std::int64_t column = 0; column < extent.columns; ++column) {
      next[column] = first + row * row_stride + column * column_stride;
    }
  }
  values_[instruction.node] = {out, 1};
}

void Interpreter::run(const TileCursor& tile, Extent extent, std::byte* const* targets) {
  for (const Instruction& instruction : program_.body) {
    std::byte* out = room_ + instruction.room * capacity_;
    if (instruction.kind == Kind::load) {
      load(instruction, tile, extent, out);
    } else if (instruction.kind == Kind::index) {
      index(instruction, tile, extent, out);
    } else {
      // What is equal across the tile, such as a function of a row's mean, is computed once.
      const auto [a, b, c] = instruction.args;
      const std::int64_t stride = values_[a].stride | values_[b].stride | values_[c].stride;
      if (instruction.result >= 0 && stride == 1 && targets && targets[instruction.result]) {
        out = targets[instruction.result];
      }
      compute(instruction, out, stride == 1 ? extent.count() : kStepWidth);
      values_[instruction.node] = {out, stride};
      prefetch(bytes_wished_per_step_);
    }
  }
  prefetch(std::numeric_limits<std::int64_t>::max());
}

const std::byte* Interpreter::spread(const Values& values, DType type, std::int64_t count) {
  copy_run(own_spare_, 1, values.data, 0, size_of(type), count);
  return own_spare_;
}

}  // namespace tessera::cpu
