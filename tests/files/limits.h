#pragma once

#include <sys/resource.h>

#include <csignal>
#include <functional>

#include "src/io/file.h"

namespace tessera::test {

// While it lives, writes beyond `bytes` of a file fail on this rank, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit lower = {std::min(bytes, before_.rlim_cur), before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &lower);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;

 private:
  void (*handler_)(int);
  rlimit before_ = {};
};

// What this process passes through system calls during `work`: `rchar` or `wchar`.
inline std::int64_t bytes_moved(const std::string& counter, const std::function<void()>& work) {
  const auto count = [&] {
    const std::string text = File("/proc/self/io", "r").read_rest();
    return std::stoll(text.substr(text.find(counter) + counter.size() + 1));
  };
  const std::int64_t before = count();
  work();
  return count() - before;
}

}  // namespace tessera::test
