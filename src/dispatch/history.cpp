#include "src/dispatch/history.h"

#include <tessera/autograd.h>

#include <atomic>

#include "src/array/elementwise.h"
#include "src/dispatch/snapshot.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

class Refusal final : public Node {
 public:
  explicit Refusal(std::string what) : what_(std::move(what)) {}

  Tensors apply(Tensors& /*gradients*/) override {
    fail(
        "{}, so it has no second derivative: write this step with pointwise ops, products and "
        "reductions",
        what_);
  }

 private:
  std::string what_;
};

// The tensor's own function, or one that takes this view of what its base's gives.
std::shared_ptr<const Remake> own_remake(const TensorImpl& tensor) {
  if (tensor.remake) return tensor.version() == tensor.remake_version ? tensor.remake : nullptr;
  const TensorImpl* root = &tensor;
  while (!root->remake && root->view && root->view->parent.defined())
    root = &root->view->base().impl();
  if (!root->remake || root->version() != root->remake_version) return nullptr;
  std::vector<ViewStep> steps;
  for (const TensorImpl* view = &tensor; view != root; view = &view->view->base().impl())
    steps.insert(steps.begin(), view->view->step);
  return std::make_shared<const Remake>([base = root->remake, steps] {
    const NoGrad no_grad;
    Tensor view = (*base)();
    for (const ViewStep& step : steps) view = step.replay(view);
    return view;
  });
}

}  // namespace

[[gnu::tls_model("initial-exec")]] constinit thread_local Rerun* this_thread_rerun = nullptr;
[[gnu::tls_model("initial-exec")]] constinit thread_local const std::shared_ptr<Node>*
    this_thread_differentiated = nullptr;

std::shared_ptr<const Remake> remake_for(const TensorImpl& tensor) {
  return this_thread_rerun != nullptr ? this_thread_rerun->save(tensor) : own_remake(tensor);
}

Generator next_draw(Generator& generator) {
  if (this_thread_rerun != nullptr) return this_thread_rerun->draw(generator);
  // Threads that share a generator get different draws.
  return {generator.seed, std::atomic_ref(generator.draws)++};
}

Tensor with_history(const Tensor& values, Edge edge) {
  Tensor alias = bare_alias(up_to_date(values));
  alias.impl().edge = std::move(edge);
  return alias;
}

void refuse_derivative(std::span<const Tensor> results, std::span<const Edge> sources,
                       std::string what) {
  const auto node = std::make_shared<Refusal>(std::move(what));
  node->next.append(sources.begin(), sources.end());
  for (const Tensor& result : results) {
    if (!result.defined() || !is_floating(result.dtype())) continue;
    result.impl().edge = {node, static_cast<int>(node->outputs.size())};
    node->outputs.push_back(result.impl().spec);
  }
}

SavedTensor::SavedTensor(const TensorImpl& given, const TensorImpl& used)
    : remake_(remake_for(used)), watched_(given.local.storage()), version_(given.version()) {
  if (!remake_) tensor_ = bare_alias(used);
}

bool SavedTensor::was_changed() const {
  const std::shared_ptr<Storage> watched = watched_.lock();
  return watched && watched->version != version_;
}

Tensor SavedTensor::values() const {
  if (!remake_) return tensor_;
  const NoGrad no_grad;
  return (*remake_)();
}

void SavedTensor::rescue_from(const Storage& storage) {
  if (watched_.lock().get() != &storage) return;
  watched_.reset();
  // The second run of a recomputed function has just taken a snapshot.
  if (remake_) return Snapshot::move_out_of(storage);
  Array& local = tensor_.impl().local;
  if (local.storage().get() != &storage) return;
  local = clone(local);
  tensor_.impl().cache.reset();
}

}  // namespace tessera
