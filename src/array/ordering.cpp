#include "src/array/ordering.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "src/array/backend.h"
#include "src/array/queue.h"

namespace tessera {
namespace {

using QueuePointer = std::shared_ptr<Queue>;

struct Uses {
  QueuePointer writer;
  std::shared_ptr<Event> written;     // Recorded when it is first needed.
  std::vector<QueuePointer> readers;  // The other queues that have read since.
};

// Blocks that only a default queue has used are not in the table. Nothing waits under the lock,
// and no queue dies under it, since workers take it too.
struct Table {
  std::mutex mutex;
  std::unordered_map<const Storage*, Uses> uses;
  std::vector<std::weak_ptr<Queue>> queues;
};

// Never destroyed: tensors in static variables may outlive it.
Table& table() {
  static auto& the_table = *new Table;
  return the_table;
}

const QueuePointer kDefault;

Queue& resolve(const QueuePointer& queue, Device device) {
  return queue ? *queue : backend(device).default_queue();
}

void wait(const QueuePointer& queue, Device device, const std::shared_ptr<Event>& event) {
  if (event && !event->has_passed()) resolve(queue, device).wait_for(event);
}

// Returns the event that the reader has to wait for, if any.
std::shared_ptr<Event> add_reader(const Storage& storage, Device device,
                                  const QueuePointer& queue) {
  const std::lock_guard lock(table().mutex);
  if (!queue && !table().uses.contains(&storage)) return nullptr;
  Uses& uses = table().uses[&storage];
  if (uses.writer == queue) return nullptr;
  if (std::count(uses.readers.begin(), uses.readers.end(), queue) == 0)
    uses.readers.push_back(queue);
  if (!uses.written) uses.written = resolve(uses.writer, device).record();
  return uses.written;
}

// Forgets a block, and returns the queues that have used it. The writer may have read it too, after
// the event of its write.
std::vector<QueuePointer> take_users(const Storage& storage) {
  const std::lock_guard lock(table().mutex);
  auto entry = table().uses.extract(&storage);
  if (entry.empty()) return {nullptr};
  Uses& uses = entry.mapped();
  uses.readers.push_back(std::move(uses.writer));
  return std::move(uses.readers);
}

}  // namespace

constinit std::atomic<int> queue_count = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local const Queues* this_thread_queues =
    nullptr;

QueuePointer make_queue(Device device) {
  std::unique_ptr<Queue> made = backend(device).make_queue();
  ++queue_count;
  QueuePointer queue(made.release(), [](const Queue* ended) {
    delete ended;
    --queue_count;
  });
  const std::lock_guard lock(table().mutex);
  std::erase_if(table().queues, [](const std::weak_ptr<Queue>& each) { return each.expired(); });
  table().queues.push_back(queue);
  return queue;
}

void synchronize_queues() {
  std::vector<std::weak_ptr<Queue>> queues;
  {
    const std::lock_guard lock(table().mutex);
    queues = table().queues;
  }
  for (const std::weak_ptr<Queue>& each : queues) {
    const QueuePointer queue = each.lock();
    if (const std::shared_ptr<Event> event = queue ? queue->record() : nullptr) event->await();
  }
}

const QueuePointer& current_queue(Device device) {
  return this_thread_queues != nullptr ? this_thread_queues->of[static_cast<int>(device)]
                                       : kDefault;
}

const QueuePointer& direct_queue(Device device) {
  return device == Device::cpu ? kDefault : current_queue(device);
}

void order_read(const Storage& storage, Device device, const QueuePointer& queue) {
  wait(queue, device, add_reader(storage, device, queue));
}

void order_write(const Storage& storage, Device device, const QueuePointer& queue) {
  const std::vector<QueuePointer> users = take_users(storage);
  if (queue) begin_uses(storage, queue);
  for (const QueuePointer& user : users) {
    if (user != queue) wait(queue, device, resolve(user, device).record());
  }
}

void announce_read(const Storage& storage, Device device, const QueuePointer& queue) {
  add_reader(storage, device, queue);
}

void begin_uses(const Storage& storage, const QueuePointer& queue) {
  const std::lock_guard lock(table().mutex);
  table().uses[&storage].writer = queue;
}

std::vector<LastUse> end_uses(const Storage& storage, Device device) {
  const std::vector<QueuePointer> users = take_users(storage);
  if (users.size() == 1 && !users[0]) return {};
  std::vector<LastUse> last;
  for (const QueuePointer& queue : users) {
    if (std::shared_ptr<Event> event = resolve(queue, device).record())
      last.push_back({queue.get(), std::move(event)});
  }
  return last;
}

}  // namespace tessera
