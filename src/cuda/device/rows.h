#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

// `kernels::Phase` and `kernels::Summary`.
enum RowPhase { kSummarize, kFinish, kBoth };
enum RowSummary { kSums, kExponentials, kMoments };

// `kernels::RowData`.
struct RowOperand {
  void* data;
  std::int64_t outer_stride, stride, inner_stride;
};

// A row is cut into parts that a team holds in its registers. A team takes one part of
// `rows_of_team` rows in turn, which lie `groups` apart.
struct RowArgs {
  std::int64_t rows, inner, length;
  std::int64_t parts, groups;
  int team, rows_of_team;
  RowOperand input, grad, output;
  void* summary;  // While summarizing, [parts, fields, rows].

  // For the norms.
  const void *moments, *weight, *bias;
  void *weight_sums, *bias_sums;  // [groups, length]
  double eps;
};

struct MergeArgs {
  void* merged;
  const void* parts;
  std::int64_t part_count, fields, rows;
  int team;
};

struct TargetArgs {
  std::int64_t rows, inner, length;
  RowOperand elements;
  void* values;  // The summary, or what is placed.
  const void* weight;
  const std::int64_t* targets;
  std::int64_t first_class, classes, ignored;
  FaultRecord* fault;
};

}  // namespace tessera::cuda
