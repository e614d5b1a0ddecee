#include "src/cpu/row_blocks.h"

#include <cstring>
#include <memory>
#include <vector>

#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

using kernels::Phase;
using kernels::RowData;
using std::int64_t;

constexpr int64_t kLine = 64;
constexpr int kMaxFields = 3;
// Short rows share a block of about this many elements, which stays in L1.
constexpr int64_t kBlockElements = 4096;
// The longest rows that stay in L2 between passes, and the stretches that longer ones are cut to.
constexpr int64_t kLongestRow = 65536;
constexpr int64_t kStretch = 16384;
constexpr int64_t kLongestRowAcross = 2048;
constexpr int64_t kStretchAcross = 128;
// Fewer rows side by side would make poor use of each page that a block touches.
constexpr int64_t kFewestRowsAcross = 64;
// A row this short leaves most of a vector's lanes idle.
constexpr int64_t kShortRow = 8;
constexpr int64_t kRowsPerSlab = 64;
constexpr int64_t kMaxSlabs = 64;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t whole_vectors(int64_t count) { return divide_up(count, kWidestVector) * kWidestVector; }

// One operand's part of a block, as lines of evenly spaced elements.
struct Patch {
  std::byte* line(int64_t index) const { return data + index * line_stride * size_of(dtype); }
  int64_t line_bytes() const { return count * size_of(dtype); }

  // Lines that follow each other without gaps, here and in the tile, move as one.
  Patch joined(int64_t pitch) const {
    if (pitch != count || line_stride != count * stride) return *this;
    return {data, dtype, 1, 0, lines * count, stride};
  }

  // A streaming store to part of a cache line is slow.
  bool suits_streaming() const {
    const auto offsets = reinterpret_cast<std::intptr_t>(data) | (line(1) - data) | line_bytes();
    return stride == 1 && (line_bytes() >= 32 * kLine || offsets % kLine == 0);
  }

  // The processor's own prefetcher does not follow short lines from page to page.
  void prefetch(int64_t index) const {
    if (stride != 1 || index >= lines || line_bytes() > 32 * kLine) return;
    for (int64_t i = 0; i < line_bytes(); i += kLine) __builtin_prefetch(line(index) + i);
  }

  std::byte* data;
  DType dtype;
  int64_t lines;
  int64_t line_stride;
  int64_t count;
  int64_t stride;
};

// One of this thread's tiles, which last between calls.
void* scratch(int slot, int64_t bytes) {
  struct alignas(kLine) CacheLine {
    std::byte bytes[kLine];
  };
  thread_local std::array<std::vector<CacheLine>, 3> tiles;
  const auto lines = static_cast<std::size_t>(divide_up(bytes, kLine));
  if (tiles[slot].size() < lines) tiles[slot] = std::vector<CacheLine>(lines);
  return tiles[slot].data();
}

}  // namespace

struct RowWalk::Place {
  int64_t outer;
  int64_t inner;
  int64_t rows;
  int64_t start;
  int64_t length;
};

// Brings blocks in, has them visited, and takes their results out.
class RowWalk::Worker {
 public:
  Worker(const RowWalk& walk, Phase phase)
      : walk_(walk), job_(walk.job_), compute_(job_.summary.dtype()), size_(size_of(compute_)) {
    block_.phase = phase;
    block_.is_across = walk.is_across_;
    block_.summary = summary_;
    block_.given = given_;
    is_large_ =
        deserves_streaming(job_.rows.count() * job_.rows.length * size_of(job_.output.dtype));
  }
  ~Worker() {
    if (is_large_) finish_streaming();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  void visit(Visitor visitor, const Place& place, const Place& next, int64_t slab,
             std::byte* summary) {
    block_.rows = place.rows;
    block_.start = place.start;
    block_.length = place.length;
    block_.slab = slab;
    choose_pitch(patch_of(job_.inputs[0], place));
    for (int slot = 0; slot < 2 && job_.inputs[slot].data; ++slot) {
      block_.inputs[slot] = read(patch_of(job_.inputs[slot], place), slot);
      block_.ahead[slot] = ahead_of(patch_of(job_.inputs[slot], next));
    }
    if (job_.given) read_fields(given_, job_.given->data(), job_.given->size(0), place);
    if (!block_.summarizes()) read_fields(summary_, summary, job_.fields, place);
    const Patch output = patch_of(job_.output, place);
    if (block_.finishes()) offer(output);

    visitor.call(visitor.closure, block_);

    if (block_.summarizes()) write_fields(summary, place);
    if (block_.finishes() && !is_tile(output)) write(output);
  }

 private:
  Patch patch_of(const RowData& operand, const Place& place) const {
    const int64_t offset = place.outer * operand.outer_stride + place.inner * operand.inner_stride +
                           place.start * operand.stride;
    std::byte* data = operand.data + offset * size_of(operand.dtype);
    const int64_t step = walk_.follows_outer_ ? operand.outer_stride : operand.inner_stride;
    return block_.is_across
               ? Patch{data, operand.dtype, place.length, operand.stride, place.rows, step}
               : Patch{data, operand.dtype, place.rows, step, place.length, operand.stride};
  }

  // An odd number of vectors spreads the columns of a tile over all the sets of a cache.
  void choose_pitch(const Patch& lead) {
    pitch_ = block_.is_across ? whole_vectors(lead.count) : lead.count;
    if (block_.is_across && lead.line_stride != lead.count) pitch_ |= kWidestVector;
  }

  bool is_tile(const Patch& patch) const {
    return !block_.is_across && patch.dtype == compute_ && patch.stride == 1;
  }
  RowBlock::Tile own_tile(const Patch& patch, int slot) const {
    return {scratch(slot, patch.lines * pitch_ * size_), pitch_};
  }

  RowBlock::Tile read(const Patch& given, int slot) const {
    if (is_tile(given)) return {given.data, given.line_stride};
    const RowBlock::Tile tile = own_tile(given, slot);
    const Patch patch = given.joined(pitch_);
    const int64_t padding = block_.is_across ? whole_vectors(given.count) - given.count : 0;
    for (int64_t i = 0; i < patch.lines; ++i) {
      patch.prefetch(i + 8);
      std::byte* line = static_cast<std::byte*>(tile.data) + i * pitch_ * size_;
      read_run(line, compute_, patch.line(i), patch.dtype, patch.stride, patch.count);
      if (padding > 0) std::memset(line + patch.count * size_, 0, padding * size_);
    }
    return tile;
  }

  RowBlock::Ahead ahead_of(const Patch& next) const {
    if (block_.is_across || next.stride != 1) return {next.data};
    return {next.data, next.line(1) - next.data, size_of(next.dtype)};
  }

  void offer(const Patch& output) {
    const bool is_direct = is_tile(output);
    block_.output =
        is_direct ? RowBlock::Tile{output.data, output.line_stride} : own_tile(output, 0);
    block_.streams = is_direct && is_large_ && output.suits_streaming();
    block_.spare = block_.streams ? own_tile(output, 2) : block_.output;
  }

  void write(const Patch& given) const {
    const Patch patch = given.joined(pitch_);
    const bool streams = is_large_ && patch.suits_streaming();
    for (int64_t i = 0; i < patch.lines; ++i) {
      const std::byte* line = static_cast<std::byte*>(block_.output.data) + i * pitch_ * size_;
      write_run(patch.line(i), patch.dtype, patch.stride, line, compute_, patch.count, streams);
    }
  }

  int64_t field_offset(int64_t field, const Place& place) const {
    return (field * job_.rows.count() + place.outer * job_.rows.inner + place.inner) * size_;
  }
  int64_t field_stride() const { return walk_.follows_outer_ ? job_.rows.inner : 1; }

  void read_fields(std::byte* to, const std::byte* from, int64_t fields, const Place& place) const {
    for (int64_t field = 0; field < fields; ++field, to += kMaxBlockRows * size_) {
      copy_run(to, 1, from + field_offset(field, place), field_stride(), size_, place.rows);
      if (!block_.is_across) continue;
      std::memset(to + place.rows * size_, 0, (whole_vectors(place.rows) - place.rows) * size_);
    }
  }

  void write_fields(std::byte* to, const Place& place) const {
    for (int field = 0; field < job_.fields; ++field) {
      copy_run(to + field_offset(field, place), field_stride(),
               summary_ + field * kMaxBlockRows * size_, 1, size_, place.rows);
    }
  }

  const RowWalk& walk_;
  const RowJob& job_;
  const DType compute_;
  const int64_t size_;
  bool is_large_;
  int64_t pitch_ = 0;
  RowBlock block_;
  alignas(kLine) std::byte summary_[kMaxFields * kMaxBlockRows * sizeof(double)];
  alignas(kLine) std::byte given_[kMaxFields * kMaxBlockRows * sizeof(double)];
};

RowWalk::RowWalk(const RowJob& job) : job_(job) {
  const kernels::Rows& rows = job.rows;
  const RowData& lead = job.inputs[0];
  follows_outer_ = rows.inner < kWidestVector
                       ? rows.outer > rows.inner
                       : rows.outer >= kWidestVector && lead.outer_stride == 1;
  neighbours_ = follows_outer_ ? rows.outer : rows.inner;
  const bool are_adjacent = (follows_outer_ ? lead.outer_stride : lead.inner_stride) == 1;
  is_across_ = neighbours_ >= kWidestVector &&
               (rows.length <= kShortRow ||
                (lead.stride != 1 && (are_adjacent || neighbours_ > rows.length)));

  const int64_t length = std::max<int64_t>(rows.length, 1);
  const bool is_whole = length <= (is_across_ ? kLongestRowAcross : kLongestRow);
  block_length_ = is_whole ? length : is_across_ ? kStretchAcross : kStretch;
  stretches_ = is_whole ? 1 : divide_up(length, block_length_);

  const int64_t fitting = kBlockElements / block_length_;
  if (is_across_) {
    block_rows_ = is_whole ? std::max(whole_vectors(fitting), kFewestRowsAcross) : kMaxBlockRows;
  } else {
    block_rows_ = std::max<int64_t>(fitting, 1);
  }
  block_rows_ = std::min(block_rows_, kMaxBlockRows);
  bands_ = divide_up(neighbours_, block_rows_) * (follows_outer_ ? rows.inner : rows.outer);
  slabs_ = bands_;
  if (job.accumulates) {
    slabs_ = std::min(bands_, std::clamp<int64_t>(rows.count() / kRowsPerSlab, 1, kMaxSlabs));
  }
}

// Bands follow each other as rows are numbered, so that those which share cache lines are close.
RowWalk::Place RowWalk::place_of(int64_t band, int64_t stretch) const {
  const kernels::Rows& rows = job_.rows;
  const int64_t per_outer = follows_outer_ ? rows.inner : divide_up(rows.inner, block_rows_);
  Place place = {band / per_outer, band % per_outer, 0, stretch * block_length_, 0};
  int64_t& first = follows_outer_ ? place.outer : place.inner;
  first *= block_rows_;
  place.rows = std::min(block_rows_, neighbours_ - first);
  place.length = std::min(block_length_, rows.length - place.start);
  return place;
}

void RowWalk::run_phase(Visitor visitor, Phase phase, const Array& summaries,
                        int64_t stretch_bytes) const {
  const int64_t units = slabs_ * stretches_;
  const int64_t grain = grain_for(job_.rows.count() * job_.rows.length / units);
  parallel_for(units, grain, [&](int64_t begin, int64_t end) {
    Worker worker(*this, phase);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t stretch = unit / slabs_;
      const int64_t slab = unit % slabs_;
      const int64_t last = bands_ * (slab + 1) / slabs_;
      for (int64_t band = bands_ * slab / slabs_; band < last; ++band) {
        const Place next = band + 1 < bands_ ? place_of(band + 1, stretch)
                                             : place_of(0, std::min(stretch + 1, stretches_ - 1));
        worker.visit(visitor, place_of(band, stretch), next, slab,
                     summaries.data() + stretch * stretch_bytes);
      }
    }
  });
}

void RowWalk::run(Visitor visitor) const {
  if (bands_ == 0) return;
  const Array& summary = job_.summary;
  if (stretches_ == 1 || job_.phase == Phase::finish) {
    return run_phase(visitor, job_.phase, summary, 0);
  }
  const Shape shape = {job_.fields, job_.rows.count()};
  const Array parts({stretches_, shape[0], shape[1]}, summary.dtype(), Device::cpu);
  run_phase(visitor, Phase::summarize, parts, parts.nbytes() / stretches_);
  kernels::merge_rows(summary.reinterpret(summary.dtype(), shape), parts, job_.kind);
  if (job_.phase == Phase::both) run_phase(visitor, Phase::finish, summary, 0);
}

}  // namespace tessera::cpu
