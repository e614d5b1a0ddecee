#pragma once

#include "strategies/summaries.h"

namespace tessera {

enum class LossReduction : std::uint8_t { none, sum, mean };

// The argument `reduction`.
LossReduction loss_reduction(const Arguments& args);

// The argument `label_smoothing`, or 0 for an op without one.
double label_smoothing(const Arguments& args);

// The dimension of the classes in an input of this rank.
inline int class_dim(int rank) { return rank == 1 ? 0 : 1; }

// A row's summary has the fields of `exponentials` if the input holds logits, then those of
// `pick_targets`, then with smoothing the weighted sum of the row and the sum of the weights.
inline constexpr int kTargetFields = 3;
inline constexpr int kSmoothingFields = 2;

}  // namespace tessera
