#include "src/cpu/worker.h"

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace tessera::cpu {
namespace {

// Bounds how far the calling thread runs ahead, and with it the memory that is held for the worker.
constexpr std::size_t kMostWaitingTasks = 64;

// What a worker shares with its events.
struct Progress {
  std::mutex mutex;
  std::condition_variable changed;
  std::uint64_t finished = 0;
  // Of the first task that threw, until somebody has heard of it.
  std::exception_ptr failure;
};

class TaskEvent final : public Event {
 public:
  TaskEvent(std::shared_ptr<Progress> progress, std::uint64_t tasks)
      : progress_(std::move(progress)), tasks_(tasks) {}

  // A failure is left for `await` to throw.
  bool has_passed() override {
    const std::lock_guard lock(progress_->mutex);
    return progress_->finished >= tasks_ && !progress_->failure;
  }

  void await() override {
    std::unique_lock lock(progress_->mutex);
    progress_->changed.wait(lock, [&] { return progress_->finished >= tasks_; });
    if (progress_->failure) std::rethrow_exception(std::exchange(progress_->failure, nullptr));
  }

 private:
  std::shared_ptr<Progress> progress_;
  std::uint64_t tasks_;
};

class Thread final : public Worker {
 public:
  ~Thread() override {
    submit(nullptr);
    thread_.join();
    // No tensor that it has made is left to hear of one.
    const std::lock_guard lock(progress_->mutex);
    progress_->failure = nullptr;
  }

  std::shared_ptr<Event> record() override {
    const std::lock_guard lock(progress_->mutex);
    const bool is_idle = progress_->finished == given_ && !progress_->failure;
    // A kernel that reads a tensor must not wait for itself.
    if (is_idle || std::this_thread::get_id() == thread_.get_id()) return nullptr;
    return std::make_shared<TaskEvent>(progress_, given_);
  }

  void wait_for(const std::shared_ptr<Event>& event) override {
    submit([event] { event->await(); });
  }

  void submit(std::function<void()> task) override {
    std::unique_lock lock(progress_->mutex);
    progress_->changed.wait(lock, [&] { return tasks_.size() < kMostWaitingTasks; });
    tasks_.push_back(std::move(task));
    ++given_;
    progress_->changed.notify_all();
  }

 private:
  std::function<void()> next_task() {
    std::unique_lock lock(progress_->mutex);
    progress_->changed.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  // An empty task ends it.
  void serve() {
    while (const std::function<void()> task = next_task()) {
      std::exception_ptr failure;
      try {
        task();
      } catch (...) {
        failure = std::current_exception();
      }
      const std::lock_guard lock(progress_->mutex);
      if (!progress_->failure) progress_->failure = std::move(failure);
      ++progress_->finished;
      progress_->changed.notify_all();
    }
  }

  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::deque<std::function<void()>> tasks_;
  std::uint64_t given_ = 0;
  std::thread thread_{[this] { serve(); }};
};

}  // namespace

std::unique_ptr<Worker> make_worker() { return std::make_unique<Thread>(); }

}  // namespace tessera::cpu
