#pragma once

#include <tessera/device.h>

#include <memory>

namespace tessera {

class Queue;
struct Queues;

/// A second line of work on a device: a CUDA stream, or on the CPU a thread of its own. Ops run in
/// order on one stream, and side by side on several. Results never depend on streams: an op waits
/// for the streams that made its operands, a write for those that still read, and freed memory is
/// not reused before they are done with it. Copies of a handle share the stream.
class Stream {
 public:
  /// A new stream on `device`.
  explicit Stream(Device device = default_device());

  /// Waits until it has finished the ops given to it. Throws if one of their kernels did.
  void synchronize() const;

 private:
  friend class StreamScope;

  Device device_;
  std::shared_ptr<Queue> queue_;
};

/// While it lives, this thread's ops on the stream's device run on that stream, and so will their
/// gradients.
class StreamScope {
 public:
  explicit StreamScope(const Stream& stream);
  ~StreamScope();
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  const Queues* before_;
  std::shared_ptr<Queues> queues_;
};

}  // namespace tessera
