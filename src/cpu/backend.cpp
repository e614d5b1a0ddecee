#include "src/array/backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "src/cpu/isa.h"

namespace tessera::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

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
  Fault* fault() override { return &fault_; }

 private:
  Fault fault_;
};

// Never destroyed: tensors in static variables may outlive it.
const bool registered = register_backend(Device::cpu, *new HostBackend);

}  // namespace
}  // namespace tessera::cpu
