#include "src/autograd/parameters.h"

#include <tessera/gradients.h>

#include "src/autograd/buffer.h"
#include "src/autograd/hooks.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/leaf.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local bool is_accumulating = false;
// The parameters for which this thread has kept local sums, oldest sum first.
[[gnu::tls_model("initial-exec")]] thread_local std::vector<std::weak_ptr<Node>> owed;

Leaf& as_leaf(const std::shared_ptr<Node>& node) { return static_cast<Leaf&>(*node); }

void deposit(const Edge& to, int /*tag*/, Tensor gradient) {
  Leaf& leaf = as_leaf(to.node);
  if (leaf.hooks) gradient = owned(run_hooks(leaf, 0, std::move(gradient)));
  {
    const std::lock_guard lock(leaf.mutex);
    const bool had_one = leaf.grad.defined();
    accumulate(leaf.grad, std::move(gradient));
    if (had_one) leaf.grad = owned(std::move(leaf.grad));
  }
  if (leaf.hooks) announce_accumulated(leaf);
}

Tensor take_deferred(Leaf& leaf) {
  const std::lock_guard lock(leaf.mutex);
  return std::exchange(leaf.deferred, {});
}

// A rank that is working alone on plain tensors must not start the others' collective.
void add_owed(Buckets& buckets, bool with_meshes) {
  for (const std::weak_ptr<Node>& each : std::exchange(owed, {})) {
    const std::shared_ptr<Node> parameter = each.lock();
    if (!parameter) continue;
    Leaf& leaf = as_leaf(parameter);
    std::unique_lock lock(leaf.mutex);
    if (!leaf.deferred.defined()) continue;
    if (leaf.deferred.layout().has_mesh() && !with_meshes) {
      owed.push_back(each);
      continue;
    }
    Tensor sum = std::exchange(leaf.deferred, {});
    lock.unlock();
    buckets.add({parameter}, 0, std::move(sum));
  }
}

void settle(const std::shared_ptr<Node>& parameter, bool has_mesh) {
  run_recorded("a gradient was read");
  const RecordingScope unrecorded(nullptr);
  const NoGrad no_grad;
  on_behalf_of({"grad", {}}, [&] {
    Buckets buckets(0, deposit);
    owed.push_back(parameter);  // Another thread may have kept it.
    add_owed(buckets, has_mesh);
    buckets.finish();
  });
}

}  // namespace

Deposits::Deposits(std::int64_t bucket_bytes)
    : buckets_(bucket_bytes, deposit), defers_(is_accumulating && !is_grad_enabled()) {}

void Deposits::add(const std::shared_ptr<Node>& parameter, Tensor gradient) {
  Leaf& leaf = as_leaf(parameter);
  const TensorSpec& home = *leaf.outputs[0];
  has_met_mesh_ |= gradient.layout().has_mesh();
  if (defers_) {
    const std::lock_guard lock(leaf.mutex);
    if (leaf.deferred.defined()) return accumulate(leaf.deferred, std::move(gradient), home);
    // The user may write to a seed before the next pass.
    leaf.deferred = owned(std::move(gradient));
    owed.push_back(parameter);
    return;
  }
  Tensor sum = take_deferred(leaf);
  accumulate(sum, std::move(gradient), home);
  buckets_.add({parameter}, 0, std::move(sum));
}

void Deposits::finish() {
  if (!defers_ && !owed.empty()) add_owed(buckets_, has_met_mesh_);
  buckets_.finish();
}

AccumulateGradients::AccumulateGradients(bool enabled)
    : was_enabled_(std::exchange(is_accumulating, enabled)) {}

AccumulateGradients::~AccumulateGradients() { is_accumulating = was_enabled_; }

void name_parameter(const Tensor& parameter, std::string name) {
  Leaf* leaf = leaf_of(parameter.impl());
  require(leaf != nullptr, "name_parameter: '{}' is not a parameter; call requires_grad_() first",
          name);
  leaf->name = std::move(name);
}

Tensor Tensor::grad() const {
  Leaf* leaf = leaf_of(impl());
  if (leaf == nullptr) return {};
  std::unique_lock lock(leaf->mutex);
  if (leaf->deferred.defined()) {
    const bool has_mesh = leaf->deferred.layout().has_mesh();
    lock.unlock();
    settle(impl().edge.node, has_mesh);
    lock.lock();
  }
  return leaf->grad;
}

void Tensor::set_grad(const Tensor& gradient) const {
  Leaf* leaf = leaf_of(impl());
  if (leaf == nullptr && !gradient.defined()) return;
  require(leaf != nullptr,
          "set_grad: this tensor is not a parameter; call requires_grad_() on it first");
  if (gradient.defined()) {
    const Spec expected = with_layout(*impl().spec, layout().resolved());
    require(same_spec(gradient.impl().spec, expected), "set_grad: expected {} on {}, got {} on {}",
            *expected, device(), *gradient.impl().spec, gradient.device());
  }
  Tensor kept = gradient.defined() ? gradient.detach() : Tensor();
  const std::lock_guard lock(leaf->mutex);
  leaf->grad = std::move(kept);
  leaf->deferred = {};
}

}  // namespace tessera
