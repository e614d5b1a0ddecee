#include <tessera/stream.h>

#include "src/array/ordering.h"
#include "src/array/queue.h"
#include "src/layout/process.h"

namespace tessera {

Stream::Stream(Device device)
    : device_(device), queue_(this_process.dry_run ? nullptr : make_queue(device)) {}

void Stream::synchronize() const {
  if (const std::shared_ptr<Event> event = queue_ ? queue_->record() : nullptr) event->await();
}

StreamScope::StreamScope(const Stream& stream)
    : before_(this_thread_queues), queues_(std::make_shared<Queues>()) {
  if (before_ != nullptr) queues_->of = before_->of;
  queues_->of[static_cast<int>(stream.device_)] = stream.queue_;
  this_thread_queues = queues_.get();
}

StreamScope::~StreamScope() { this_thread_queues = before_; }

}  // namespace tessera
