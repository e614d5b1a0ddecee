#pragma once

#include <tessera/extend/listener.h>

#include <utility>

namespace tessera {

// Hears of this thread's work while it lives, unless a younger one does.
class Observer : public Listener {
 public:
  Observer() : outer_(std::exchange(current_, this)) {}
  ~Observer() override { current_ = outer_; }
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // Before each kernel on a mesh, with the cost model's time for it.
  virtual void on_work(double /*seconds*/) {}

  // The youngest, or null.
  static Observer* current() { return current_; }

 private:
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local Observer* current_ =
      nullptr;
  Observer* outer_;
};

}  // namespace tessera
