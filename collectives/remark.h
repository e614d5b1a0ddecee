#pragma once

#include <string>
#include <utility>

namespace tessera {

// Says what this thread's collectives are about while it lives, for the error that ranks get if
// they disagree on one.
class Remark {
 public:
  explicit Remark(std::string text)
      : text_(std::move(text)), outer_(std::exchange(current_, &text_)) {}
  ~Remark() { current_ = outer_; }
  Remark(const Remark&) = delete;
  Remark& operator=(const Remark&) = delete;

  // The youngest one's text, or null.
  static const std::string* current() { return current_; }

 private:
  [[gnu::tls_model(
      "initial-exec")]] static inline constinit thread_local const std::string* current_ = nullptr;
  std::string text_;
  const std::string* outer_;
};

}  // namespace tessera
