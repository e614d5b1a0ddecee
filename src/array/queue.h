#pragma once

#include <functional>
#include <memory>

// What a stream is to each device.
namespace tessera {

// A point in a queue's work. It may outlive the queue.
class Event {
 public:
  virtual ~Event() = default;

  virtual bool has_passed() = 0;
  // Blocks this thread until then. Throws if work before it has failed.
  virtual void await() = 0;
};

// Work that runs in the order in which it was given. Any thread may use a queue, and destroying one
// waits for its work.
class Queue {
 public:
  virtual ~Queue() = default;

  // The point after all that it has been given so far; null if that is sure to have passed.
  virtual std::shared_ptr<Event> record() = 0;
  // What it is given from now on starts after `event`, which is of the same device.
  virtual void wait_for(const std::shared_ptr<Event>& event) = 0;
};

// A CPU's queue, other than the default one, which is the calling thread itself.
class Worker : public Queue {
 public:
  virtual void submit(std::function<void()> task) = 0;
};

}  // namespace tessera
