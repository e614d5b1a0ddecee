#pragma once

#include <tessera/extend/storage.h>

#include <array>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

// Orders the uses of a block of memory between the queues of its device: a use waits for the event
// of each earlier one that it conflicts with, and the allocator holds a freed block until all have
// passed. Wherever a queue is named, null stands for the device's default one.
namespace tessera {

class Event;
class Queue;

// How many queues exist beside the default ones. While there is none, nothing needs ordering.
extern constinit std::atomic<int> queue_count;
inline bool has_queues() { return queue_count.load(std::memory_order_relaxed) != 0; }

std::shared_ptr<Queue> make_queue(Device device);

// Blocks until every queue, but for the default ones, has finished what it has been given.
void synchronize_queues();

// Where a thread's ops run, by device.
struct Queues : std::enable_shared_from_this<Queues> {
  std::array<std::shared_ptr<Queue>, 2> of;
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local const Queues* this_thread_queues;

// Gives this thread other queues while it lives. Null stands for the default ones.
class QueuesScope {
 public:
  explicit QueuesScope(const Queues* queues) : before_(std::exchange(this_thread_queues, queues)) {}
  ~QueuesScope() { this_thread_queues = before_; }
  QueuesScope(const QueuesScope&) = delete;
  QueuesScope& operator=(const QueuesScope&) = delete;

 private:
  const Queues* before_;
};

// The queue of this thread's ops.
const std::shared_ptr<Queue>& current_queue(Device device);

// The queue of the kernels that this thread calls itself. A GPU's go to the current queue, and the
// CPU's run at once.
const std::shared_ptr<Queue>& direct_queue(Device device);

// One of these comes before `queue` is given work that reads, or writes, the block.
void order_read(const Storage& storage, Device device, const std::shared_ptr<Queue>& queue);
void order_write(const Storage& storage, Device device, const std::shared_ptr<Queue>& queue);

// Says that `queue` will read the block later. The event of its write is recorded now, so that the
// reader need not wait for what the producer is given in between.
void announce_read(const Storage& storage, Device device, const std::shared_ptr<Queue>& queue);

// For the allocator: the last use of a block by one queue, whose address is only compared.
struct LastUse {
  const Queue* queue;
  std::shared_ptr<Event> event;
};

// Takes note of a block that is ready for work on `queue`.
void begin_uses(const Storage& storage, const std::shared_ptr<Queue>& queue);

// Forgets a block. The result is empty if only the default queue has used it.
std::vector<LastUse> end_uses(const Storage& storage, Device device);

}  // namespace tessera
