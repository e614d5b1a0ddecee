#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

// Each warp owns 16 rows: of queries, or for their gradients, of keys.
inline constexpr int kAttentionThreads = 128;
inline constexpr int kOwnRows = kAttentionThreads / kWarpThreads * 16;

// [batch, heads, rows, size], with dense rows that start at a pack and hold whole packs.
struct Heads {
  void* data;
  std::int64_t batch_step, head_step, row_step;
  int rows, size;
  bool is_f32;  // Only a gradient may be.
};

// As in `kernels::Attention`. The forward pass leaves the last five empty.
struct AttentionArgs {
  Heads query, key, value, out;
  float* log_sums;
  int heads, key_heads, group, first_head;
  // Row i sees the keys up to `reach + i`. Without causality that is all of them.
  int reach;
  float scale;

  Heads grad_out, grad_query, grad_key, grad_value;
  // For each query row, `out` times `grad_out`.
  float* expected;
};

}  // namespace tessera::cuda
