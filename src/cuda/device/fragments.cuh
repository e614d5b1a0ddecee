#pragma once

#include "src/cuda/device/attention.h"
#include "src/cuda/device/elements.cuh"

// Matrices of 16 rows that a warp holds in registers, and their products on the tensor cores with
// tiles in shared memory. A thread has columns 2t and 2t + 1 of every 8, in rows g and g + 8, where
// its lane is 4g + t.
namespace tessera::cuda {

inline int lane_number() { return threadIdx.x % kWarpThreads; }

// Of the `i`th of a thread's four numbers in a piece of 16 by 8.
inline int row_in_piece(int i) { return lane_number() / 4 + i / 2 * 8; }
inline int column_in_piece(int i) { return lane_number() % 4 * 2 + i % 2; }

// One head's matrix.
template <class T>
struct Matrix {
  Matrix(const Heads& heads, int batch, int head)
      : heads(heads), start(batch * heads.batch_step + head * heads.head_step) {}

  bool has(int row, int column) const { return row < heads.rows && column < heads.size; }
  template <class U = T>
  U* at(int row, int column) const {
    return static_cast<U*>(heads.data) + start + row * heads.row_step + column;
  }

  const Heads& heads;
  i64 start;
};

// Rows in shared memory. The padding puts eight neighbours into different banks.
template <class T, int kRows, int kColumns>
struct alignas(kPackBytes) Tile {
  static constexpr int kPack = kPackBytes / sizeof(T);

  // The block starts to copy rows from `first`. Beyond the matrix there are zeros.
  void start_loading(const Matrix<T>& from, int first) {
#pragma unroll
    for (int pack = 0; pack < kRows * kColumns / kPack; pack += kAttentionThreads) {
      const int element = (pack + threadIdx.x) * kPack;
      const int row = element / kColumns, column = element % kColumns;
      const bool exists = from.has(first + row, column);
      start_copy(&rows[row][column], exists ? from.at(first + row, column) : from.at(0, 0), exists);
    }
  }

  T rows[kRows][kColumns + kPack];
};

// The left side of a product: pairs of 16-bit numbers.
template <class T, int kColumns>
struct Factor {
  // Beyond the matrix there are zeros.
  static Factor load(const Matrix<T>& from, int first) {
    Factor factor;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int row = first + row_in_piece(i % 2 * 2), column = i / 2 * 8 + column_in_piece(0);
      factor.pairs[i] =
          from.has(row, column) ? *reinterpret_cast<const u32*>(from.at(row, column)) : 0;
    }
    return factor;
  }

  // Element `i % 2` of a pair, whose row is that of `i % 4` in a piece.
  float operator[](int i) const { return widen_half<T>(pairs[i / 2], i % 2); }

  u32 pairs[kColumns / 4];
};

// The result of products.
template <int kColumns>
struct Sums {
  static constexpr int kCount = kColumns / 2;
  static int row(int i) { return row_in_piece(i % 4); }
  static int column(int i) { return i / 4 * 8 + column_in_piece(i % 4); }
  // Which of the thread's two rows holds number `i`.
  static constexpr int half(int i) { return i / 2 % 2; }
  // And which of its columns.
  static constexpr int own_column(int i) { return i / 4 * 2 + i % 2; }

  float& operator[](int i) { return values[i]; }

  template <class T>
  Factor<T, kColumns> rounded() const {
    Factor<T, kColumns> factor;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      factor.pairs[i] = round_pair<kSame<T, bf16>>(values[2 * i], values[2 * i + 1]);
    }
    return factor;
  }

  // Adds `left` times the transpose of the tile's rows from `first`.
  template <class T, int kRows, int kInner>
  void add_with_rows(const Factor<T, kInner>& left, const Tile<T, kRows, kInner>& tile, int first) {
    const int lane = lane_number();
    add_product<false>(left, [&](int inner, int column) {
      return &tile.rows[first + column + lane % 8 + lane / 16 * 8][inner + lane / 8 % 2 * 8];
    });
  }

  // Adds `left` times the tile's rows from `first`.
  template <class T, int kRows, int kInner>
  void add_mix(const Factor<T, kInner>& left, const Tile<T, kRows, kColumns>& tile, int first) {
    const int lane = lane_number();
    add_product<true>(left, [&](int inner, int column) {
      return &tile.rows[first + inner + lane % 16][column + lane / 16 * 8];
    });
  }

  // Writes each of the thread's two rows times its factor.
  template <class T>
  void store(const Matrix<T>& to, int first, float upper, float lower) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (!to.has(first + row(i), column(i))) continue;
      const float factor = half(i) == 0 ? upper : lower;
      const Pack<float, 2> pair = {{values[i] * factor, values[i + 1] * factor}};
      if (to.heads.is_f32) {
        store_pack(to.template at<float>(first + row(i), column(i)), pair);
      } else {
        *reinterpret_cast<u32*>(to.at(first + row(i), column(i))) =
            round_pair<kSame<T, bf16>>(pair[0], pair[1]);
      }
    }
  }

  float values[kCount] = {};

 private:
  // `address_of` gives this thread's row of the right side's 16 by 16 square at a position.
  template <bool kTransposes, class T, int kInner, class AddressOf>
  void add_product(const Factor<T, kInner>& left, const AddressOf& address_of) {
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        u32 right[4];
        load_matrices<kTransposes>(right, address_of(inner, column));
        multiply_add<kSame<T, bf16>>(values + column / 2, left.pairs + inner / 4, right);
        multiply_add<kSame<T, bf16>>(values + column / 2 + 4, left.pairs + inner / 4, right + 2);
      }
    }
  }
};

// Combines the numbers of the four threads that share a row.
template <class Combine>
float over_row(float value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    value = combine(value, __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(value), distance)));
  }
  return value;
}

}  // namespace tessera::cuda
