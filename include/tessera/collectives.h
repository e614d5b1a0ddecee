#pragma once

#include <tessera/arguments.h>

#include <functional>
#include <string_view>
#include <vector>

/// Communication under the program's own control, checked and counted like that of ops.
namespace tessera {

/// A tensor that is still on its way. One that is dropped is waited for first.
class PendingTensor {
 public:
  explicit PendingTensor(std::function<Tensor()> finish) : finish_(std::move(finish)) {}
  PendingTensor(PendingTensor&&) = default;
  PendingTensor& operator=(PendingTensor&&) = default;

  /// The tensor; the same one on later calls. The first is a collective, so all ranks make it in
  /// one order among their others. It throws if the input was written in between.
  Tensor wait(CallSite site = CallSite::here());

 private:
  std::function<Tensor()> finish_;
  Tensor result_;
};

/// Starts `redistribute` without waiting for other ranks. Gradients flow back through the result.
PendingTensor start_redistribute(TensorArg input, const Layout& layout);

/// The calls below involve the ranks that differ from this one only along `axis`, and name them by
/// their coordinates on it. They take plain tensors on the mesh's device, such as those from
/// `to_local`, and have no gradients. A result that may differ between the mesh's ranks is
/// rank-local, like one from `to_local`.

/// Waits until every rank along the axis has called it.
void barrier(const Mesh& mesh, std::string_view axis, CallSite site = CallSite::here());

/// The tensor of the rank at `root`. The others pass one of the same shape and dtype.
Tensor broadcast(TensorArg local, const Mesh& mesh, std::string_view axis, int root = 0);

/// The ranks' tensors combined elementwise, with the same bits on each.
Tensor all_reduce(TensorArg local, const Mesh& mesh, std::string_view axis,
                  Reduce reduce = Reduce::sum);

/// Sends `local` to the rank at `to`, and may wait until that calls `receive`. So two ranks cannot
/// both send first; `all_to_all` swaps tensors.
void send(TensorArg local, const Mesh& mesh, std::string_view axis, int to);

/// The tensor that the rank at `from` sends, which must have this shape and dtype.
Tensor receive(const Shape& shape, DType dtype, const Mesh& mesh, std::string_view axis, int from,
               CallSite site = CallSite::here());

/// Gives `parts[i]` to the rank at `i`, and returns what each rank gave this one. The parts have
/// one dtype and any shapes, which the receivers need not know.
std::vector<Tensor> all_to_all(const TensorListArg& parts, const Mesh& mesh, std::string_view axis);

}  // namespace tessera
