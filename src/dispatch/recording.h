#pragma once

#include <string_view>
#include <utility>

// What the dispatcher knows of ops that a compiled function has recorded and not yet run.
namespace tessera {

class Recording {
 public:
  // Runs them, which gives values to the tensors that they promised. `cause` completes "because".
  virtual void run(std::string_view cause) = 0;

 protected:
  ~Recording() = default;
};

// Where this thread's ops go; null while they run at once.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local Recording* this_thread_recording;

// Comes before whatever changes a tensor that a recorded op may read.
inline void run_recorded(std::string_view cause) {
  if (this_thread_recording != nullptr) [[unlikely]]
    this_thread_recording->run(cause);
}

// Gives this thread another recording, or none, while it lives.
class RecordingScope {
 public:
  explicit RecordingScope(Recording* recording)
      : before_(std::exchange(this_thread_recording, recording)) {}
  ~RecordingScope() { this_thread_recording = before_; }
  RecordingScope(const RecordingScope&) = delete;
  RecordingScope& operator=(const RecordingScope&) = delete;

 private:
  Recording* before_;
};

}  // namespace tessera
