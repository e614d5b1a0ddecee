#include "src/compile/junction.h"

#include <tessera/autograd.h>
#include <tessera/extend/backward.h>
#include <tessera/ops/views.h>

#include "src/compile/lead.h"
#include "src/dispatch/snapshot.h"
#include "src/dispatch/views.h"

namespace tessera::compiler {
namespace {

// A build that has any product has these too.
constexpr std::string_view kFirstProduct = "matmul";
constexpr std::string_view kFurtherProduct = "add_product";

// A parameter's hook may update it after its product's turn, which is before the junction's.
Tensor safe_from_writes(const Tensor& matrix) {
  const auto snapshot = std::make_shared<const Snapshot>(matrix.impl());
  TensorImpl& values = snapshot->tensor().impl();
  values.edge = matrix.impl().edge;
  return Tensor(std::shared_ptr<TensorImpl>(snapshot, &values));
}

// The op's own node, which is left all gradients but that of the rows.
class ProductNode final : public Node {
 public:
  ProductNode(std::shared_ptr<Backward> own, const Factors& factors, const Edge& pair)
      : own_(std::move(own)), factors_(factors) {
    caller = own_->caller;
    outputs = own_->outputs;
    next = own_->next;
    rows_ = std::exchange(next[factors.rows], pair);
    next.push_back({pair.node, pair.output + 1});
  }

  Tensors apply(Tensors& gradients) override {
    // For a second derivative the saved rows need their history, though that costs a product.
    own_->next[factors_.rows] = is_grad_enabled() ? rows_ : Edge();
    if (is_grad_enabled()) static_cast<Junction&>(*next.back().node).share_group();
    const Tensor gradient = gradients[0];
    const Tensor matrix = safe_from_writes(own_->saved(factors_.matrix));
    Tensors leaving = own_->apply(gradients);
    leaving[factors_.rows] = gradient;
    leaving.push_back(matrix);
    return leaving;
  }

  void release() override { own_->release(); }

 private:
  std::shared_ptr<Backward> own_;
  Factors factors_;
  Edge rows_;
};

}  // namespace

std::optional<Factors> Factors::of(const Graph& graph, const Operation& operation) {
  const std::string_view name = operation.is_move() ? "" : operation.op->name();
  const bool is_addmm = name == "addmm" && operation.args->real("alpha") == 1;
  if (name != "linear" && name != "matmul" && !is_addmm) return std::nullopt;
  const Factors factors = {is_addmm ? 1 : 0, is_addmm ? 2 : 1, name == "linear"};
  const auto rank_of = [&](int operand) {
    return graph.values[operation.operands[operand]].spec->rank();
  };
  if (rank_of(factors.rows) < 2 || rank_of(factors.matrix) != 2) return std::nullopt;
  return factors;
}

Junction::Junction(const Tensor& value, Onward onward) : onward_(onward) {
  if (onward == Onward::delivered) {
    next.push_back(value.impl().edge);
    return;
  }
  group_ = value.impl().edge;
  next = group_.node->next;
  caller = group_.node->caller;
  has_second_derivative = group_.node->has_second_derivative;
}

void Junction::join(const std::shared_ptr<Junction>& junction, const Factors& factors,
                    const Tensor& result) {
  Edge& edge = result.impl().edge;
  // A mode may have answered with other ops.
  const auto own = std::dynamic_pointer_cast<Backward>(edge.node);
  if (!own || own->next.size() <= std::size_t(factors.matrix)) return junction->share_group();
  const Edge pair = {junction, static_cast<int>(junction->outputs.size())};
  junction->outputs.push_back(own->output_spec());
  junction->outputs.push_back(own->spec(factors.matrix));
  junction->is_transposed_.push_back(factors.is_transposed);
  edge = {std::make_shared<ProductNode>(own, factors, pair)};
}

Tensors Junction::apply(Tensors& arrived) {
  std::optional<Call> product;
  for (std::size_t i = 0; i < arrived.size(); i += 2) {
    if (!arrived[i].defined()) continue;
    const Tensor total = product ? dispatch(*product)[0] : Tensor();
    product.emplace(find_op(total.defined() ? kFurtherProduct : kFirstProduct));
    if (total.defined()) product->add(total);
    product->add(arrived[i]);
    product->add(is_transposed_[i / 2] ? arrived[i + 1] : transpose(arrived[i + 1], 0, 1));
  }
  if (onward_ == Onward::delivered) return dispatch(*product);

  Lead lead(*product, group_.node->outputs[group_.output], onward_ == Onward::kept);
  Tensors seeds(group_.node->outputs.size());
  seeds[group_.output] = lead.result();
  Tensors leaving = group_.node->apply(seeds);
  if (onward_ == Onward::kept) current(lead.result());
  return leaving;
}

void Junction::release() {
  if (group_.node && !shares_group_) group_.node->release();
}

}  // namespace tessera::compiler
