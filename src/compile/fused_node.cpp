#include "src/compile/fused_node.h"

#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

#include "src/dispatch/broadcast.h"
#include "src/dispatch/history.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/snapshot.h"

namespace tessera::compiler {
namespace {

class FusedNode final : public Node {
 public:
  FusedNode(std::shared_ptr<const Fusion> fusion, std::span<const Tensor> inputs,
            std::span<const Scalar> scalars)
      : fusion_(std::move(fusion)),
        scalars_(scalars.begin(), scalars.end()),
        saved_(inputs.size()),
        awaited_(fusion_->differentiable) {
    has_second_derivative = false;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      next.push_back(inputs[i].impl().edge);
      input_specs_.push_back(spec_of(inputs[i]));
      if (!fusion_->is_saved[i]) continue;
      saved_[i].remake = remake_for(inputs[i].impl());
      // Eager ops would have saved values in between, so a later write to an input is no mistake.
      if (!saved_[i].remake) saved_[i].snapshot.emplace(inputs[i].impl());
    }
    if (const auto& reduction = fusion_->forward->reduction) scalars_.push_back(reduction->divisor);
  }

  Tensors apply(Tensors& gradients) override {
    // The engine would copy a parameter's gradient that shared its memory.
    std::uint64_t parameters = 0;
    for (std::size_t i = 0; i < next.size(); ++i)
      parameters |= std::uint64_t{next[i].node && next[i].node->is_leaf} << i;
    Tensors leaving =
        run(fusion_->gradient({seeds_of(gradients), parameters}), gradients, input_specs_);
    reached_ = seeds_of(gradients);
    return leaving;
  }

  // Outputs that this pass did not reach may have a backward pass of their own.
  void release() override {
    awaited_ &= ~reached_;
    if (awaited_ == 0) saved_.clear();
  }

  Tensor gradient_of(int output, const Tensors& arrived) override {
    const Tensor total = run(fusion_->gradient({.seeds = seeds_of(arrived), .probe = output}),
                             arrived, {&outputs[output], 1})[0];
    return total.defined() ? total.to(outputs[output]->dtype) : arrived[output];
  }

 private:
  struct Saved {
    std::shared_ptr<const Remake> remake;
    std::optional<Snapshot> snapshot;
  };

  static std::uint64_t seeds_of(const Tensors& gradients) {
    std::uint64_t seeds = 0;
    for (std::size_t i = 0; i < gradients.size(); ++i)
      seeds |= std::uint64_t{gradients[i].defined()} << i;
    return seeds;
  }

  Tensor source(std::size_t number, const Tensors& arrived) const {
    if (number < next.size()) {
      require(!saved_.empty(), "{}", kFreedByEarlierPass);
      const Saved& saved = saved_[number];
      return saved.remake ? (*saved.remake)() : saved.snapshot->tensor();
    }
    const Tensor& seed = arrived[number - next.size()];
    const auto& reduction = fusion_->forward->reduction;
    return reduction ? reshape(seed, reduction->kept) : seed;
  }

  Tensors run(const Fusion::Gradient& gradient, const Tensors& arrived,
              std::span<const Spec> targets) const {
    Tensors computed;
    if (gradient.pass) {
      Tensors sources;
      for (const int number : gradient.pass->sources) sources.push_back(source(number, arrived));
      computed = run_pass(gradient.pass, fusion_->domain, sources, scalars_);
    }
    Tensors totals(targets.size());
    for (const Fusion::Gradient::Part& part : gradient.parts) {
      const TensorSpec& target = *targets[part.target];
      const Tensor& given = part.seed >= 0 ? arrived[part.seed] : computed[part.output];
      // A sum in 16 bits could overflow where the target's dtype does not.
      const Tensor term = sum_to(given.to(promote(given.dtype(), target.dtype)), target.shape);
      Tensor& total = totals[part.target];
      total = total.defined() ? total + term : term;
    }
    return totals;
  }

  std::shared_ptr<const Fusion> fusion_;
  SmallVector<Scalar, 8> scalars_;
  SmallVector<Spec, 4> input_specs_;
  std::vector<Saved> saved_;
  std::uint64_t awaited_;
  std::uint64_t reached_ = 0;
};

}  // namespace

void record_history(std::shared_ptr<const Fusion> fusion, std::span<const Tensor> inputs,
                    std::span<const Scalar> scalars, const Tensors& results) {
  const std::uint64_t differentiable = fusion->differentiable;
  if (differentiable == 0) return;
  const auto node = std::make_shared<FusedNode>(std::move(fusion), inputs, scalars);
  for (int i = 0; i < std::ssize(results); ++i) {
    node->outputs.push_back(spec_of(results[i]));
    if ((differentiable >> i & 1) != 0) results[i].impl().edge = {node, i};
  }
}

}  // namespace tessera::compiler
