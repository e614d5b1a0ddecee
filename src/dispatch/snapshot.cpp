#include "src/dispatch/snapshot.h"

#include <atomic>
#include <mutex>
#include <set>

#include "src/array/elementwise.h"

namespace tessera {
namespace {

using Tenancy = std::pair<const Storage*, Snapshot*>;

// Spares writes the lock in programs that take no snapshots.
constinit std::atomic<std::size_t> tenant_count = 0;
constinit std::mutex mutex;

std::set<Tenancy>& tenants() {
  static auto& all = *new std::set<Tenancy>;
  return all;
}

}  // namespace

Snapshot::Snapshot(const TensorImpl& tensor)
    : tensor_(bare_alias(tensor)), version_(tensor.version()) {
  const std::lock_guard lock(mutex);
  tenants().emplace(tensor.local.storage().get(), this);
  ++tenant_count;
}

Snapshot::~Snapshot() {
  const std::lock_guard lock(mutex);
  tenant_count -= tenants().erase({tensor_.impl().local.storage().get(), this});
}

const Tensor& Snapshot::tensor() const {
  require(tensor_.impl().version() == version_,
          "{} was changed in place after it was saved for the backward pass", *tensor_.impl().spec);
  return tensor_;
}

void Snapshot::move_out_of(const Storage& storage) {
  if (tenant_count.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex);
  auto tenant = tenants().lower_bound({&storage, nullptr});
  while (tenant != tenants().end() && tenant->first == &storage) {
    TensorImpl& kept = tenant->second->tensor_.impl();
    kept.local = clone(kept.local);
    kept.cache.reset();
    tenant->second->version_ = kept.version();
    tenant = tenants().erase(tenant);
    --tenant_count;
  }
}

}  // namespace tessera
