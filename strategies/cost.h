#pragma once

#include <tessera/extend/spec.h>

#include <cstdint>

// The cost model. Every figure is worked out from global metadata, so all ranks agree on it.
namespace tessera {

// A set of mesh axes: bit `i` stands for axis `i`.
using AxisSet = std::uint32_t;

// What communication costs the rank that it costs most.
struct Traffic {
  int collectives = 0;
  std::int64_t bytes_received = 0;
  double seconds = 0;

  Traffic& operator+=(const Traffic& other) {
    collectives += other.collectives;
    bytes_received += other.bytes_received;
    seconds += other.seconds;
    return *this;
  }
};

// Moving a tensor between two layouts. It is all zeros exactly when no rank needs another's data.
// The search calls it for every candidate, so it takes microseconds on a mesh of any size.
Traffic estimate_redistribution(const TensorSpec& from, const TensorSpec& to);

// Merging one summary of `bytes` from each rank along `axes`.
Traffic estimate_merge(const Mesh& mesh, AxisSet axes, std::int64_t bytes);

// One rank's time for local work.
double estimate_compute(Device device, double flops, double bytes_touched);

// Changes whenever the estimates do, so that cached plans can be dropped.
std::uint64_t cost_model_version();

}  // namespace tessera
