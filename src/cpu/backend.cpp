#include "src/array/backend.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "src/cpu/huge_pages.h"
#include "src/cpu/isa.h"
#include "src/cpu/memory_file.h"
#include "src/cpu/memory_room.h"
#include "src/cpu/worker.h"

namespace tessera::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kLargeBlock = std::size_t{128} << 10;
// The room is looked at once for so many bytes, and as many are left free.
constexpr std::int64_t kStep = 32 << 20;
constexpr std::int64_t kAmple = std::int64_t{1} << 60;

std::int64_t room_for_blocks() {
  static const char* const setting = std::getenv("TESSERA_CHECK_MEMORY");
  if (setting == nullptr || std::strcmp(setting, "0") != 0) return memory_room() - kStep;
  // Linux refuses more than this of a process's own memory, but not of a memory file.
  struct sysinfo host = {};
  if (sysinfo(&host) != 0) return kAmple;
  return static_cast<std::int64_t>((host.totalram + host.totalswap) * host.mem_unit);
}

// Takes a block's pages now, and keeps an eye on the room, since other ranks may be doing the same.
bool populate(std::byte* block, std::int64_t bytes, bool is_in_file) {
  constexpr std::int64_t kPage = HugePages::kPageBytes;
  std::byte* first = page_of(block);
  bytes += block - first;
  for (std::int64_t done = 0; done < bytes; done += kPage) {
    if (done > 0 && done % kStep == 0 && bytes - done > room_for_blocks()) return false;
    if (is_in_file) MemoryFile::make_huge(first + done);
    // Linux before 5.14 does not know the request.
    if (madvise(first + done, kPage, MADV_POPULATE_WRITE) != 0 && errno != EINVAL) return false;
  }
  return true;
}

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

  // Linux grants more memory than it has, and kills a process that then uses it. So a block is
  // refused unless there is room for it, and one that takes much of that room takes it at once.
  void* allocate(std::size_t size) override {
    const auto bytes = static_cast<std::int64_t>(size);
    const bool is_checked = (unchecked_bytes_ += bytes) >= kStep;
    const std::int64_t room = is_checked ? room_for_blocks() : kAmple;
    if (bytes > room) return nullptr;
    if (is_checked) unchecked_bytes_ = 0;
    if (size < kLargeBlock) {
      void* block = nullptr;
      return posix_memalign(&block, kCacheLine, size) == 0 ? block : nullptr;
    }
    std::byte* block = MemoryFile::own().allocate(bytes);
    const bool is_in_file = block != nullptr;
    if (!is_in_file) block = static_cast<std::byte*>(huge_pages_.allocate(size));
    const bool takes_pages_now = block != nullptr && (is_in_file || bytes > room / 16);
    if (!takes_pages_now || populate(block, bytes, is_in_file)) return block;
    release(block, size);
    return nullptr;
  }
  void release(void* block, std::size_t bytes) override {
    if (bytes < kLargeBlock) return std::free(block);
    if (!MemoryFile::own().release(static_cast<std::byte*>(block), bytes))
      huge_pages_.release(block, bytes);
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
  std::atomic<std::int64_t> unchecked_bytes_ = 0;
  HugePages huge_pages_;
};

// Never destroyed: tensors in static variables may outlive it.
const bool registered = register_backend(Device::cpu, *new HostBackend);

}  // namespace
}  // namespace tessera::cpu
