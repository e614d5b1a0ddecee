#pragma once

#include "src/cuda/device/fragments.cuh"

// Attention of 16-bit heads of up to `kSize` numbers, in one kernel that never writes the scores.
// Its gradient takes two, one for the queries and one for the keys and values, so that each sum has
// one owner and needs no atomics. Exponents are counted in powers of two.
namespace tessera::cuda {

inline float minus_infinity() { return __uint_as_float(0xff800000); }
inline float sum_over_row(float value) {
  return over_row(value, [](float a, float b) { return a + b; });
}

// The block's batch, head and rows. With causality the last queries and the first keys have most
// work, so they go first.
struct OwnRows {
  OwnRows(int heads, int rows, bool from_the_end) {
    const int blocks = (rows + kOwnRows - 1) / kOwnRows, turn = blockIdx.x % blocks;
    block_first = (from_the_end ? blocks - 1 - turn : turn) * kOwnRows;
    first = block_first + threadIdx.x / kWarpThreads * 16;
    head = blockIdx.x / blocks % heads;
    batch = blockIdx.x / blocks / heads;
  }

  int batch, head, block_first, first;
};

// Of a head's first row, in `log_sums` and `expected`.
inline i64 row_index(const AttentionArgs& args, int batch, int head) {
  return (i64{batch} * args.heads + head) * args.query.rows;
}

inline int keys_seen_by(const AttentionArgs& args, int row) {
  return args.reach + row < args.key.rows ? args.reach + row + 1 : args.key.rows;
}

// Which of a thread's scores count, where their columns start at `first_key`.
struct Sight {
  Sight(const AttentionArgs& args, const OwnRows& own, int first_key) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      keys[half] =
          keys_seen_by(args, own.first + row_in_piece(2 * half)) - first_key - column_in_piece(0);
    }
  }

  bool has(int i) const { return i / 4 * 8 + i % 2 < keys[i / 2 % 2]; }

  int keys[2];  // For each of the thread's rows, from its first column on.
};

// Two matrices pass through shared memory tile by tile, the next arriving while one is in use.
template <class T, int kSize>
struct Passage {
  static constexpr int kRows = kSize <= 64 ? 64 : 32;
  // The gradient holds more in registers, so it takes a tile in pieces.
  static constexpr int kPiece = kRows / 2;
  struct Tiles {
    Tile<T, kRows, kSize> first, second;
  };

  template <class Load, class Use>
  static void run(int count, const Load& load, const Use& use) {
    __shared__ Tiles stages[2];
    if (count > 0) load(0, stages[0]);
    for (int i = 0; i < count; ++i) {
      finish_copies();
      __syncthreads();
      if (i + 1 < count) load(i + 1, stages[(i + 1) % 2]);
      use(i, stages[i % 2]);
    }
  }

  // The keys and the values that the block's queries see. `use` gets each tile's first key.
  template <class Use>
  static void of_keys(const AttentionArgs& args, const OwnRows& own, const Use& use) {
    const int key_head = (args.first_head + own.head) / args.group;
    const Matrix<T> keys(args.key, own.batch, key_head), values(args.value, own.batch, key_head);
    run((keys_seen_by(args, own.block_first + kOwnRows - 1) + kRows - 1) / kRows,
        [&](int i, Tiles& tiles) {
          tiles.first.start_loading(keys, i * kRows);
          tiles.second.start_loading(values, i * kRows);
        },
        [&](int i, const Tiles& tiles) { use(i * kRows, tiles.first, tiles.second); });
  }
};

template <class T, int kSize>
void attend(const AttentionArgs& args) {
  using Keys = Passage<T, kSize>;
  using Scores = Sums<Keys::kRows>;
  const OwnRows own(args.heads, args.query.rows, true);
  const auto query = Factor<T, kSize>::load({args.query, own.batch, own.head}, own.first);
  const float scale = args.scale * kLog2E;
  Sums<kSize> mixed;
  float greatest[2] = {minus_infinity(), minus_infinity()}, total[2] = {};

  Keys::of_keys(args, own, [&](int first_key, const auto& keys, const auto& values) {
    Scores scores;
    scores.add_with_rows(query, keys, 0);
    const Sight sight(args, own, first_key);
    float peak[2] = {greatest[0], greatest[1]}, shift[2], fading[2];
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      scores[i] = sight.has(i) ? scores[i] * scale : minus_infinity();
      peak[Scores::half(i)] = fmaxf(peak[Scores::half(i)], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = over_row(peak[half], [](float a, float b) { return fmaxf(a, b); });
      shift[half] = peak[half] == minus_infinity() ? 0 : peak[half];
      fading[half] = fast_exp2(greatest[half] - shift[half]);
      greatest[half] = peak[half];
      total[half] *= fading[half];
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      scores[i] = fast_exp2(scores[i] - shift[Scores::half(i)]);
      total[Scores::half(i)] += scores[i];
    }
#pragma unroll
    for (int i = 0; i < mixed.kCount; ++i) mixed[i] *= fading[mixed.half(i)];
    mixed.add_mix(scores.template rounded<T>(), values, 0);
  });

  float shares[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = sum_over_row(total[half]);
    shares[half] = sum == 0 ? 0 : 1 / sum;
    const int row = own.first + row_in_piece(2 * half);
    if (row >= args.query.rows || column_in_piece(0) != 0) continue;
    args.log_sums[row_index(args, own.batch, own.head) + row] = greatest[half] / kLog2E + logf(sum);
  }
  mixed.store(Matrix<T>(args.out, own.batch, own.head), own.first, shares[0], shares[1]);
}

// A row beyond the end reads the last one's numbers, which spares a branch. It is never used.
inline int within_queries(const AttentionArgs& args, int row) {
  return row < args.query.rows ? row : args.query.rows - 1;
}

// What turns a query row's scores into weights. It makes those of a row that saw nothing zero.
inline float shift_of(float log_sum) {
  return log_sum == minus_infinity() ? -log_sum : log_sum * kLog2E;
}

// Turns a score into its weight, and the weight's gradient into the score's.
inline void differentiate(const AttentionArgs& args, bool is_seen, float shift, float expected,
                          float& score, float& slope) {
  score = is_seen ? fast_exp2(score * (args.scale * kLog2E) - shift) : 0;
  slope = is_seen ? score * (slope - expected) : 0;
}

// It also leaves `expected`.
template <class T, int kSize>
void attend_to_queries(const AttentionArgs& args) {
  using Keys = Passage<T, kSize>;
  using Scores = Sums<Keys::kPiece>;
  const OwnRows own(args.heads, args.query.rows, true);
  const auto load = [&](const Heads& heads) {
    return Factor<T, kSize>::load({heads, own.batch, own.head}, own.first);
  };
  const auto query = load(args.query), grad_out = load(args.grad_out), out = load(args.out);
  const i64 head_start = row_index(args, own.batch, own.head);
  float shift[2], expected[2] = {};
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i) expected[Scores::half(i)] += out[i] * grad_out[i];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own.first + row_in_piece(2 * half);
    shift[half] = shift_of(args.log_sums[head_start + within_queries(args, row)]);
    expected[half] = sum_over_row(expected[half]);
    if (row < args.query.rows && column_in_piece(0) == 0) {
      args.expected[head_start + row] = expected[half];
    }
  }

  Sums<kSize> gradient;
  Keys::of_keys(args, own, [&](int first_key, const auto& keys, const auto& values) {
#pragma unroll 1
    for (int piece = 0; piece < Keys::kRows; piece += Keys::kPiece) {
      Scores scores, slopes;
      scores.add_with_rows(query, keys, piece);
      slopes.add_with_rows(grad_out, values, piece);
      const Sight sight(args, own, first_key + piece);
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        differentiate(args, sight.has(i), shift[Scores::half(i)], expected[Scores::half(i)],
                      scores[i], slopes[i]);
      }
      gradient.add_mix(slopes.template rounded<T>(), keys, piece);
    }
  });
  gradient.store(Matrix<T>(args.grad_query, own.batch, own.head), own.first, args.scale,
                 args.scale);
}

// Here the scores are transposed: a row is a key, and a column a query.
template <class T, int kSize>
void attend_to_keys(const AttentionArgs& args) {
  using Queries = Passage<T, kSize>;
  using Scores = Sums<Queries::kPiece>;
  const OwnRows own(args.key_heads, args.key.rows, false);
  const auto key = Factor<T, kSize>::load({args.key, own.batch, own.head}, own.first);
  const auto value = Factor<T, kSize>::load({args.value, own.batch, own.head}, own.first);

  // The query heads that use this key head, and their rows that see any of the block's keys.
  const int group_start = own.head * args.group - args.first_head;
  const int first_head = group_start < 0 ? 0 : group_start;
  const int end_head =
      group_start + args.group < args.heads ? group_start + args.group : args.heads;
  const int first_row = own.block_first > args.reach ? own.block_first - args.reach : 0;
  const int rows = first_row < args.query.rows ? args.query.rows - first_row : 0;
  const int tiles_of_head = (rows + Queries::kRows - 1) / Queries::kRows;
  const auto head_of = [&](int tile) { return first_head + tile / tiles_of_head; };
  const auto row_of = [&](int tile) { return first_row + tile % tiles_of_head * Queries::kRows; };

  Sums<kSize> grad_key, grad_value;
  const auto load = [&](int tile, typename Queries::Tiles& tiles) {
    tiles.first.start_loading({args.query, own.batch, head_of(tile)}, row_of(tile));
    tiles.second.start_loading({args.grad_out, own.batch, head_of(tile)}, row_of(tile));
  };
  const auto use = [&](int tile, const typename Queries::Tiles& tiles) {
    const i64 head_start = row_index(args, own.batch, head_of(tile));
    const float *log_sums = args.log_sums + head_start, *expected = args.expected + head_start;
    const int tile_row = row_of(tile);
#pragma unroll 1
    for (int piece = 0; piece < Queries::kRows; piece += Queries::kPiece) {
      // For each of the thread's columns. The products below hide the wait for them.
      float column_log_sums[Scores::kCount / 2], column_expected[Scores::kCount / 2];
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        if (Scores::half(i) != 0) continue;
        const int row = within_queries(args, tile_row + piece + Scores::column(i));
        column_log_sums[Scores::own_column(i)] = log_sums[row];
        column_expected[Scores::own_column(i)] = expected[row];
      }
      Scores scores, slopes;
      scores.add_with_rows(key, tiles.first, piece);
      slopes.add_with_rows(value, tiles.second, piece);
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        const int row = tile_row + piece + Scores::column(i), column = Scores::own_column(i);
        const bool is_seen =
            (row < args.query.rows) & (own.first + Scores::row(i) - args.reach <= row);
        differentiate(args, is_seen, shift_of(column_log_sums[column]), column_expected[column],
                      scores[i], slopes[i]);
      }
      grad_value.add_mix(scores.template rounded<T>(), tiles.second, piece);
      grad_key.add_mix(slopes.template rounded<T>(), tiles.first, piece);
    }
  };
  Queries::run((end_head - first_head) * tiles_of_head, load, use);
  grad_key.store(Matrix<T>(args.grad_key, own.batch, own.head), own.first, args.scale, args.scale);
  grad_value.store(Matrix<T>(args.grad_value, own.batch, own.head), own.first, 1, 1);
}

}  // namespace tessera::cuda
