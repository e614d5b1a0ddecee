#pragma once

#include "src/compile/graph.h"

namespace tessera::compiler {

// A value in a layout other than the one that it was made in.
struct Copy {
  int value;
  Spec spec;
  Traffic traffic;
  // The operation that needs it first, or for one that restores a held value, its maker.
  int operation;
  // The resolved copy that it is made from, or -1.
  int from = -1;
  bool restores = false;
  int readers = 0;
  bool may_be_explicit = true;
  bool must_be_explicit = false;
  bool serves_views = false;
};

// The graph under one set of choices.
struct Outcome {
  bool beats(const Outcome& other) const {
    return seconds < other.seconds * (1 - 1e-9) && bytes <= other.bytes &&
           bytes + backward_bytes <= other.bytes + other.backward_bytes;
  }
  void charge_backward(const Traffic& traffic) {
    seconds += traffic.seconds;
    backward_bytes += traffic.bytes_received;
  }
  void charge(const Traffic& traffic) {
    seconds += traffic.seconds;
    bytes += traffic.bytes_received;
  }

  // For each operation: its operands as it finds them, its choice or null for a move, and the copy
  // or -1 that it reads for each.
  std::vector<std::vector<Spec>> given;
  std::vector<const Candidate*> chosen;
  std::vector<ValueIds> reads;
  std::vector<Copy> copies;
  double seconds = 0;
  std::int64_t bytes = 0;
  std::int64_t backward_bytes = 0;
};

// Makes a graph follow an outcome. A move becomes an operation of its own if several ops need it,
// if its op would not have chosen it, or if it is small and may find company. The others are left
// to their ops.
void rewrite(Graph& graph, const Outcome& outcome);

// Whether a move costs mostly latency, so that it should wait for others to share a collective.
bool is_small(const Traffic& traffic);

}  // namespace tessera::compiler
