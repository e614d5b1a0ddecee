#include "src/array/backend.h"

#include <cstdlib>
#include <cstring>

#include "src/cpu/huge_pages.h"
#include "src/cpu/isa.h"
#include "src/cpu/worker.h"

namespace tessera::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kLargeBlock = std::size_t{128} << 10;

// The CPU's default queue.
class CallingThread final : public Queue {
 public:
  std::shared_ptr<Event> record() override { return nullptr; }
  void wait_for(const std::shared_ptr<Event>& event) override { event->await(); }
};

class HostBackend final : public Backend {
 public:
  int device_count() override {
    check_isa_setting();
    return 1;
  }

  void* allocate(std::size_t bytes) override {
    if (bytes >= kLargeBlock) return huge_pages_.allocate(bytes);
    void* block = nullptr;
    return posix_memalign(&block, kCacheLine, bytes) == 0 ? block : nullptr;
  }
  void release(void* block, std::size_t bytes) override {
    bytes >= kLargeBlock ? huge_pages_.release(block, bytes) : std::free(block);
  }

  void upload(void* to, const void* from, std::size_t count) override {
    std::memcpy(to, from, count);
  }
  void download(void* to, const void* from, std::size_t count) override {
    std::memcpy(to, from, count);
  }
  void synchronize() override {}
  Queue& default_queue() override { return calling_thread_; }
  std::unique_ptr<Queue> make_queue() override { return make_worker(); }
  Fault* fault() override { return &fault_; }

 private:
  CallingThread calling_thread_;
  Fault fault_;
  HugePages huge_pages_;
};

// Never destroyed: tensors in static variables may outlive it.
const bool registered = register_backend(Device::cpu, *new HostBackend);

}  // namespace
}  // namespace tessera::cpu
