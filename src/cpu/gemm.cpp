#include "src/cpu/gemm.h"

#include <optional>
#include <utility>

#include "src/cpu/blocks.h"
#include "src/cpu/gemm_bf16.h"
#include "src/cpu/gemm_tiles.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

// A block of `a` stays in the second-level cache while the panels of `b` pass it one by one, each
// fetched while the one before it is at work. Operands are copied only where their dtype or strides
// call for it.
namespace tessera::cpu {
namespace {

// A block has this many rows, and takes a slab of this many bytes from each.
constexpr std::int64_t kBlockRows = 264;
constexpr std::int64_t kSlabBytes = 1536;
// An operand that spans no more than this stays in the cache whatever its strides.
constexpr std::int64_t kCompactBytes = 128 << 10;
// Products of 16-bit floats go through blocks of f32 sums with this many columns.
constexpr std::int64_t kWideColumns = 384;
// With few rows, `b` is read along its runs, as many at a time as the processor follows by itself.
constexpr std::int64_t kStreams = 16;
constexpr std::int64_t kShortRow = 48;
// A block of very short rows has more of them: this many elements of `a` and `c` together.
constexpr std::int64_t kLeastBlockElements = 6144;
// A `b` of at most this many elements is packed once for all blocks.
constexpr std::int64_t kTinyElements = 512;
// Fewer multiply-adds do not repay moving their operands to another core's cache. Reading an
// element of `b` counts as `kReadingCost` of them.
constexpr std::int64_t kLeastShare = 1 << 22;
constexpr std::int64_t kReadingCost = 128;

std::int64_t divide_up(std::int64_t count, std::int64_t by) { return (count + by - 1) / by; }

// The size of equal pieces, in whole `unit`s, that cover `count` and are at most `limit`.
std::int64_t even_piece(std::int64_t count, std::int64_t limit, std::int64_t unit) {
  if (count <= limit) return count;
  return divide_up(divide_up(count, divide_up(count, limit)), unit) * unit;
}

Product part_of(const Product& p, std::int64_t row, std::int64_t rows, std::int64_t column,
                std::int64_t columns) {
  return {p.c.from(row, column),
          p.a.from(row, 0),
          p.b.from(0, column),
          std::min(rows, p.m - row),
          std::min(columns, p.n - column),
          p.k,
          p.alpha,
          p.addend.data ? p.addend.from(row, column) : Matrix{},
          p.beta};
}

bool has_dense_rows(const Matrix& matrix, std::int64_t columns, DType dtype) {
  return matrix.dtype == dtype && (matrix.column_stride == 1 || columns == 1);
}

// Whether its rows follow each other without gaps, so that they are converted as one.
bool is_one_run(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  return (matrix.column_stride == 1 || columns == 1) && (matrix.row_stride == columns || rows == 1);
}

bool is_compact(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  const std::int64_t span = rows * matrix.row_stride + columns * matrix.column_stride;
  return span * size_of(matrix.dtype) <= kCompactBytes;
}

// Rows that lie a large power of two apart compete for a few of the cache's sets.
bool has_spread_rows(const Matrix& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride * size_of(matrix.dtype) % 8192 != 0;
}

// Whether a panel can be read again and again where it lies: as runs of several whole lines.
bool has_whole_line_panels(const Matrix& b, std::int64_t width) {
  const std::int64_t size = size_of(b.dtype);
  return has_spread_rows(b) && width * size >= 256 && b.row_stride * size % 64 == 0 &&
         reinterpret_cast<std::uintptr_t>(b.data) % 64 == 0;
}

Lookahead lookahead(const Matrix& block, std::int64_t rows, std::int64_t columns) {
  const std::int64_t size = size_of(block.dtype);
  if (block.column_stride == 1) return {block.data, rows, columns * size, block.row_stride * size};
  if (block.row_stride == 1) return {block.data, columns, rows * size, block.column_stride * size};
  return {};
}

// Rows that do not repay a call each are converted many at a time.
void convert_short_rows(const Matrix& to, const Matrix& from, std::int64_t rows,
                        std::int64_t columns) {
  constexpr std::int64_t kTile = 2048;
  alignas(64) std::byte tile[kTile * sizeof(double)];
  alignas(64) std::byte spare[kTile * sizeof(double)];
  const DType wide = size_of(to.dtype) > size_of(from.dtype) ? to.dtype : from.dtype;
  for (std::int64_t row = 0; row < rows; row += kTile / columns) {
    const Extent extent = {std::min(kTile / columns, rows - row), columns};
    read_block(tile, wide, {from.at(row, 0), from.dtype, from.row_stride, 1}, extent, spare);
    write_block({to.at(row, 0), to.dtype, to.row_stride, 1}, tile, wide, extent, spare, false);
  }
}

// At most one block of rows, where `c` has the dtype of the sums. If `wanted` has data, the same
// block of it is fetched during the last slab, a share of its rows with each panel.
void multiply_block(Product p, const GemmTiles& tiles, const Matrix& wanted = {}) {
  const DType dtype = p.c.dtype;
  const std::int64_t size = size_of(dtype);
  const std::int64_t width = tiles.panel_width;
  std::optional<Buffer> bias;
  if (p.addend.data && !has_dense_rows(p.addend, p.n, dtype)) {
    const bool is_bias = p.addend.row_stride == 0 && p.m > 1;
    const Matrix to = is_bias ? Matrix{bias.emplace(1, p.n, dtype).matrix.data, dtype} : p.c;
    pack(to, std::exchange(p.addend, to), is_bias ? 1 : p.m, p.n);
  }

  const bool streams_b =
      p.m <= kFewRows && p.b.dtype == dtype && p.b.column_stride == 1 && p.b.row_stride >= width;
  const std::int64_t depth = streams_b ? kStreams : even_piece(p.k, kSlabBytes / size, 64 / size);
  const bool packs_a = p.a.dtype != dtype || !(is_compact(p.a, p.m, depth) || has_spread_rows(p.a));
  const bool packs_b =
      !has_dense_rows(p.b, p.n, dtype) ||
      !(streams_b || is_compact(p.b, depth, width) || has_whole_line_panels(p.b, width));
  const std::int64_t a_stride =
      p.k <= kShortRow && is_one_run(p.a, p.m, p.k) ? depth : padded_stride(depth, dtype);
  const std::int64_t b_stride = p.n < width && is_one_run(p.b, p.k, p.n) ? p.n : width;
  const std::int64_t a_bytes = packs_a ? divide_up(p.m * a_stride * size, 64) * 64 : 0;
  std::optional<Storage> scratch;
  if (packs_a || packs_b) scratch.emplace(a_bytes + depth * width * size, Device::cpu);

  const auto panel_at = [&](std::int64_t start, std::int64_t column) {
    if (streams_b || start >= p.k) return Lookahead{};
    return lookahead(p.b.from(start, column), std::min(depth, p.k - start),
                     std::min(width, p.n - column));
  };
  for (std::int64_t start = 0; start < p.k; start += depth) {
    Product slab = p;
    slab.k = std::min(depth, p.k - start);
    slab.a = p.a.from(0, start);
    slab.b = p.b.from(start, 0);
    if (start > 0) {
      slab.addend = p.c;
      slab.beta = 1;
    }
    if (packs_a) {
      slab.a = {scratch->data(), dtype, a_stride};
      pack(slab.a, p.a.from(0, start), p.m, slab.k);
    }
    for (std::int64_t column = 0; column < p.n; column += width) {
      Product panel = part_of(slab, 0, p.m, column, width);
      if (packs_b) {
        panel.b = {scratch->data() + a_bytes, dtype, b_stride};
        pack(panel.b, slab.b.from(0, column), slab.k, panel.n);
      }
      Lookahead next =
          column + width < p.n ? panel_at(start, column + width) : panel_at(start + depth, 0);
      Lookahead share;
      if (wanted.data && start + depth >= p.k) {
        const std::int64_t first = p.m * column / p.n;
        share = lookahead(wanted.from(first, 0), p.m * (column + panel.n) / p.n - first, p.n);
        next.then = &share;
      }
      tiles.multiply_panel(panel, next);
    }
  }
}

bool suits_dots(const Product& p) { return p.m <= kFewRows && p.k >= 32 && p.b.row_stride == 1; }

// A few rows, or at most one block of them and `kWideColumns`, where some matrix holds 16-bit
// floats.
void multiply_narrow_block(Product p, const GemmTiles& tiles) {
  const Matrix out = p.c;
  std::optional<Buffer> sums;
  if (out.dtype != f32) p.c = sums.emplace(p.m, p.n, f32).matrix;
  if (sums && p.n <= kShortRow) p.c.row_stride = p.n;
  if (suits_dots(p)) {
    const Buffer rows(p.m, p.k, f32);
    pack(rows.matrix, std::exchange(p.a, rows.matrix), p.m, p.k);
    if (p.addend.data) pack(p.c, std::exchange(p.addend, p.c), p.m, p.n);
    tiles.multiply_by_dots(p);
  } else if (suits_bf16_units(p)) {
    multiply_in_bf16_units(p);
  } else {
    multiply_block(p, tiles);
  }
  if (sums) unpack(out, p.c, p.m, p.n);
}

bool is_all_of(const Product& p, DType dtype) {
  return p.a.dtype == dtype && p.b.dtype == dtype && p.c.dtype == dtype &&
         (!p.addend.data || p.addend.dtype == dtype);
}

Product transposed(const Product& p) {
  return {p.c.transposed(),
          p.b.transposed(),
          p.a.transposed(),
          p.n,
          p.m,
          p.k,
          p.alpha,
          p.addend.transposed(),
          p.beta};
}

bool has_halves(const Product& p) { return size_of(p.b.dtype) == 2 || size_of(p.c.dtype) == 2; }

void multiply_by_dots(const Product& p, const GemmTiles& tiles) {
  parallel_for(p.n, grain_for(p.k), [&](std::int64_t begin, std::int64_t end) {
    const Product part = part_of(p, 0, p.m, begin, end - begin);
    has_halves(p) ? multiply_narrow_block(part, tiles) : tiles.multiply_by_dots(part);
  });
}

// Threads share out the strips of all blocks. However those fall, the sum for an element runs over
// the same slabs in the same order.
void multiply_by_blocks(Product p, const GemmTiles& tiles, kernels::Epilogue* epilogue) {
  const bool is_narrow = has_halves(p);
  const std::int64_t rows =
      even_piece(p.m, std::max(kBlockRows, kLeastBlockElements / (p.k + p.n)), kTileRows);
  const std::int64_t width = is_narrow ? even_piece(p.n, kWideColumns, 64) : tiles.panel_width;
  const std::int64_t strips = divide_up(p.n, width);
  const DType dtype = accumulator_of(p.c.dtype);
  std::optional<Buffer> tiny_b;
  if (p.m > rows && p.k * p.n <= kTinyElements && !has_dense_rows(p.b, p.n, dtype)) {
    const Matrix packed = tiny_b.emplace(p.k, p.n, dtype).matrix;
    pack(packed, std::exchange(p.b, packed), p.k, p.n);
  }
  // Narrow blocks have rows so short that working on them costs more than the cache saves.
  const kernels::OnBlock on_block =
      epilogue != nullptr && !is_narrow ? epilogue->claim({p.m, p.n}) : nullptr;
  const Matrix wanted = on_block ? matrix_of(epilogue->wanted) : Matrix{};
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    while (begin < end) {
      const std::int64_t first = begin % strips;
      const std::int64_t count = is_narrow ? 1 : std::min(strips - first, end - begin);
      const std::int64_t row = begin / strips * rows;
      const Product block = part_of(p, row, rows, first * width, count * width);
      if (is_narrow) {
        multiply_narrow_block(block, tiles);
      } else {
        multiply_block(block, tiles, wanted.data ? wanted.from(row, first * width) : Matrix{});
      }
      if (on_block) on_block({{row, first * width}, {block.m, block.n}});
      begin += count;
    }
  };
  const std::int64_t work = std::max(rows, kReadingCost) * std::max(width, tiles.panel_width) * p.k;
  parallel_for(divide_up(p.m, rows) * strips, divide_up(kLeastShare, work), run);
}

}  // namespace

void multiply(const Product& p, kernels::Epilogue* epilogue) {
  const DType dtype = accumulator_of(p.c.dtype);
  const GemmTiles& tiles = gemm_tiles(dtype);
  if (has_halves(p) && suits_dots(p)) return multiply_by_dots(p, tiles);
  if (is_all_of(p, dtype)) {
    if (suits_dots(p) && p.a.column_stride == 1) return multiply_by_dots(p, tiles);
    if (p.b.row_stride == 1 && suits_dots(transposed(p)))
      return multiply_by_dots(transposed(p), tiles);
    const bool is_tiny = p.n <= tiles.panel_width && p.m <= 64 && p.k <= 64;
    if (is_tiny && has_dense_rows(p.b, p.n, dtype) &&
        (!p.addend.data || has_dense_rows(p.addend, p.n, dtype))) {
      return tiles.multiply_panel(p, {});
    }
  } else if (p.n == 1 && p.m > kFewRows && p.c.row_stride == 1 && suits_dots(transposed(p))) {
    return multiply_by_blocks(transposed(p), tiles, nullptr);
  }
  // Dense columns times a vector fill the lanes only as a row.
  if (p.n == 1 && p.m > kTileRows && p.a.row_stride == 1 && p.c.row_stride == 1) {
    return multiply_by_blocks(transposed(p), tiles, nullptr);
  }
  multiply_by_blocks(p, tiles, epilogue);
}

void multiply_in_cache(const Product& p) {
  const GemmTiles& tiles = gemm_tiles(p.c.dtype);
  for (std::int64_t column = 0; column < p.n; column += tiles.panel_width) {
    tiles.multiply_panel(part_of(p, 0, p.m, column, tiles.panel_width), {});
  }
}

void pack(const Matrix& to, const Matrix& from, std::int64_t rows, std::int64_t columns) {
  if (is_one_run(to, rows, columns) && is_one_run(from, rows, columns))
    return convert(to.data, to.dtype, from.data, from.dtype, rows * columns);
  if (to.dtype != from.dtype && columns <= kShortRow && from.column_stride == 1) {
    return convert_short_rows(to, from, rows, columns);
  }
  gemm_tiles(to.dtype).pack(to, from, rows, columns);
}

void unpack(const Matrix& to, const Matrix& from, std::int64_t rows, std::int64_t columns) {
  const bool is_gapless = is_one_run(to, rows, columns) && is_one_run(from, rows, columns);
  if (to.dtype == from.dtype || is_gapless) return pack(to, from, rows, columns);
  if (columns <= kShortRow) return convert_short_rows(to, from, rows, columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    write_run(to.at(row, 0), to.dtype, 1, from.at(row, 0), from.dtype, columns, false);
  }
}

}  // namespace tessera::cpu
