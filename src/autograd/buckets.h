#pragma once

#include <functional>
#include <list>
#include <map>

#include "collectives/progress.h"
#include "src/dispatch/tensor_impl.h"

namespace tessera {

// Brings finished gradients to their tensors' layouts, many in one collective, while the backward
// pass goes on. Where a bucket ends follows from shapes, layouts and the order of the gradients
// alone, so all ranks agree on it.
class Buckets {
 public:
  // Gets a gradient in its tensor's layout, row-major and with memory of its own.
  using Receiver = std::function<void(const Edge& to, int tag, Tensor gradient)>;

  // With 0 `bytes`, the device's usual size.
  Buckets(std::int64_t bytes, Receiver receiver) : bytes_(bytes), receiver_(std::move(receiver)) {}

  // The receiver is called at once for a gradient that is in place, and else from a later `add` or
  // from `finish`.
  void add(const Edge& to, int tag, Tensor gradient);
  // Between the steps of the pass, helps along the buckets that are in flight.
  void advance() const {
    if (in_flight_ > 0) advance_started_moves();
  }
  void finish();

 private:
  struct Bucket {
    std::vector<std::pair<Edge, int>> addresses;
    std::vector<Tensor> gradients;
    std::int64_t bytes = 0;
    std::function<Tensors()> finish;
  };
  // The buckets of one mesh, which ranks outside it know nothing of.
  struct Line {
    Bucket open;
    std::list<Bucket> in_flight;
  };

  void start(Line& line);
  void land(Line& line);
  void hand_over(Bucket bucket, Tensors results);

  std::int64_t bytes_;
  Receiver receiver_;
  std::map<std::uint64_t, Line> lines_;
  int in_flight_ = 0;
};

}  // namespace tessera
