#include "src/array/backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "src/cpu/isa.h"
#include "src/cpu/worker.h"

namespace tessera::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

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

  // Faulting in small pages costs as much as the arithmetic on them, so ask for huge ones.
  void* allocate(std::size_t bytes) override {
    void* block = nullptr;
    const bool is_large = bytes >= kHugePage;
    if (posix_memalign(&block, is_large ? kHugePage : kCacheLine, bytes) != 0) return nullptr;
    if (is_large) madvise(block, bytes, MADV_HUGEPAGE);
    return block;
  }
  void release(void* block, std::size_t /*bytes*/) override { std::free(block); }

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
};

// Never destroyed: tensors in static variables may outlive it.
const bool registered = register_backend(Device::cpu, *new HostBackend);

}  // namespace
}  // namespace tessera::cpu
