#pragma once

#include "src/array/kernels/rows.h"

namespace tessera::kernels {

// One class for each row. The rows hold the classes from `first_class` on, of `classes` in all. A
// target is here if it is one of those that they hold and is not `ignored`.
struct Targets {
  const Array& indices;  // Contiguous i64.
  std::int64_t first_class = 0;
  std::int64_t classes = 0;
  std::int64_t ignored = 0;
};

// Writes a summary of three fields: the row's element at its target, the target's weight, and 1.
// All three are 0 unless the target is here. One that is outside [0, classes) and not ignored is an
// `index_out_of_range` fault. `weight` is contiguous, with `rows.length` elements of the summary's
// dtype; if it is left out, weights are 1.
struct PickTargets {
  Rows rows;
  const Array& summary;
  RowData input;
  Targets targets;
  const Array& weight;

  Device device() const { return summary.device(); }
};
inline constinit Kernel<const PickTargets&> pick_targets{"pick_targets"};

// Overwrites each row's element at its target, if that is here, with the row's entry in `values`,
// which is contiguous f32 or f64. The other elements stay.
struct PlaceTargets {
  Rows rows;
  const Array& values;
  RowData output;
  Targets targets;

  Device device() const { return values.device(); }
};
inline constinit Kernel<const PlaceTargets&> place_targets{"place_targets"};

}  // namespace tessera::kernels
