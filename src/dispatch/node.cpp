#include <tessera/autograd.h>
#include <tessera/extend/node.h>

#include <atomic>
#include <map>

#include "src/array/ordering.h"
#include "src/dispatch/leaf.h"
#include "src/dispatch/recording.h"
#include "src/dispatch/tensor_impl.h"

namespace tessera {
namespace {

constinit std::atomic<std::uint64_t> nodes_made = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool grad_is_enabled = true;

class Step final : public Node {
 public:
  explicit Step(std::function<Tensors(const Tensor&)> backward) : backward_(std::move(backward)) {}
  Tensors apply(Tensors& gradients) override { return backward_(gradients[0]); }

 private:
  std::function<Tensors(const Tensor&)> backward_;
};

std::uint64_t next_parameter_number(const Mesh& mesh) {
  static std::mutex mutex;
  static auto& counts = *new std::map<std::uint64_t, std::uint64_t>;
  const std::lock_guard lock(mutex);
  return ++counts[mesh.hash()];
}

}  // namespace

bool is_grad_enabled() { return grad_is_enabled; }

GradMode::GradMode(bool enabled) : was_enabled_(std::exchange(grad_is_enabled, enabled)) {}

GradMode::~GradMode() { grad_is_enabled = was_enabled_; }

Node::Node()
    : sequence(nodes_made.fetch_add(1, std::memory_order_relaxed)), caller(current_caller()) {
  if (this_thread_queues != nullptr) queues = this_thread_queues->shared_from_this();
}

// One by one, so that a long history cannot overflow the stack.
Node::~Node() {
  auto released = std::move(next);
  while (!released.empty()) {
    const std::shared_ptr<Node> node = std::move(released.back().node);
    released.pop_back();
    if (node.use_count() != 1) continue;
    for (Edge& edge : node->next) released.push_back(std::move(edge));
    node->next.clear();
  }
}

Leaf::Leaf(Spec spec) {
  if (spec->layout.has_mesh()) number = next_parameter_number(spec->layout.mesh());
  outputs.push_back(std::move(spec));
  is_leaf = true;
  queues.reset();
}

void record_step(const Tensor& output, const Tensors& inputs,
                 std::function<Tensors(const Tensor& gradient)> backward, bool takes_pending) {
  if (!is_grad_enabled() || !is_floating(output.dtype()) ||
      std::none_of(inputs.begin(), inputs.end(),
                   [](const Tensor& input) { return input.requires_grad(); })) {
    return;
  }
  run_recorded("a step of the backward pass was added by hand");
  const auto step = std::make_shared<Step>(std::move(backward));
  for (const Tensor& input : inputs) step->next.push_back(input.impl().edge);
  step->outputs.push_back(output.impl().spec);
  step->takes_pending = takes_pending;
  output.impl().edge = {step};
}

}  // namespace tessera
