#include "src/compile/fused_node.h"

#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

#include "src/autograd/hooks.h"
#include "src/dispatch/broadcast.h"
#include "src/dispatch/history.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/snapshot.h"

namespace tessera::compiler {
namespace {

class FusedNode final : public Node, public ChainedOutputs {
 public:
  FusedNode(std::shared_ptr<const Fusion> fusion, std::span<const Tensor> inputs,
            std::span<const Scalar> scalars, const Tensors& results)
      : fusion_(std::move(fusion)),
        scalars_(scalars.begin(), scalars.end()),
        saved_(inputs.size() + 1),
        awaited_(fusion_->differentiable) {
    has_second_derivative = false;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      next.push_back(inputs[i].impl().edge);
      input_specs_.push_back(spec_of(inputs[i]));
      if (fusion_->is_saved[i]) saved_[i].keep(inputs[i].impl());
    }
    if (fusion_->saves_slope()) saved_.back().keep(results.back().impl());
    if (!fusion_->ending) return;
    scalars_.push_back(fusion_->ending->reduction.divisor);
    if (fusion_->ending->reads_result()) saved_.back().keep(results[0].impl());
  }

  Tensors apply(Tensors& gradients) override {
    // The engine would copy a parameter's gradient that shared its memory.
    std::uint64_t parameters = 0;
    for (std::size_t i = 0; i < next.size(); ++i)
      parameters |= std::uint64_t{next[i].node && next[i].node->is_leaf} << i;
    Tensors leaving = run(fusion_->gradient({seeds_of(gradients), parameters, replaced}), gradients,
                          input_specs_);
    reached_ = seeds_of(gradients);
    return leaving;
  }

  // Outputs that this pass did not reach may have a backward pass of their own.
  void release() override {
    awaited_ &= ~reached_;
    if (awaited_ == 0) saved_.clear();
  }

  Tensor gradient_of(int output, const Tensors& arrived) override {
    const Tensor total =
        run(fusion_->gradient({.seeds = seeds_of(arrived), .replaced = replaced, .probe = output}),
            arrived, {&outputs[output], 1})[0];
    return total.defined() ? total.to(outputs[output]->dtype) : arrived[output];
  }

 private:
  struct Saved {
    // Eager ops would have saved values in between, so a later write to an input is no mistake.
    void keep(const TensorImpl& tensor) {
      remake = remake_for(tensor);
      if (!remake) snapshot.emplace(tensor);
    }

    std::shared_ptr<const Remake> remake;
    std::optional<Snapshot> snapshot;
  };

  static std::uint64_t seeds_of(const Tensors& gradients) {
    std::uint64_t seeds = 0;
    for (std::size_t i = 0; i < gradients.size(); ++i)
      seeds |= std::uint64_t{gradients[i].defined()} << i;
    return seeds;
  }

  // The sources that come after the inputs.
  Tensors further_sources(const Tensors& arrived) const {
    Tensors further = arrived;
    if (fusion_->saves_slope()) further.push_back(saved(next.size()));
    if (const std::optional<Ending>& ending = fusion_->ending) {
      const Shape& kept = ending->reduction.kept;
      further = {reshape(arrived[0], kept),
                 ending->reads_result() ? reshape(saved(next.size()), kept) : Tensor()};
      for (const auto& statistic : fusion_->statistics)
        further.push_back(run(statistic, further)[0]);
    }
    return further;
  }

  Tensor saved(std::size_t index) const {
    require(!saved_.empty(), "{}", kFreedByEarlierPass);
    const Saved& entry = saved_[index];
    return entry.remake ? (*entry.remake)() : entry.snapshot->tensor();
  }

  Tensors run(const std::shared_ptr<const Pass>& pass, const Tensors& further) const {
    Tensors sources;
    for (const std::size_t number : pass->sources)
      sources.push_back(number < next.size() ? saved(number) : further[number - next.size()]);
    return run_pass(pass, fusion_->domain, sources, scalars_);
  }

  Tensors run(const Fusion::Gradient& gradient, const Tensors& arrived,
              std::span<const Spec> targets) const {
    const Tensors computed =
        gradient.pass ? run(gradient.pass, further_sources(arrived)) : Tensors();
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
  // The inputs, then the slope or the result of an ending.
  std::vector<Saved> saved_;
  std::uint64_t awaited_;
  std::uint64_t reached_ = 0;
};

}  // namespace

void record_history(std::shared_ptr<const Fusion> fusion, std::span<const Tensor> inputs,
                    std::span<const Scalar> scalars, const Tensors& results) {
  const std::uint64_t differentiable = fusion->differentiable;
  if (differentiable == 0) return;
  const int count = static_cast<int>(fusion->outputs.size());
  const auto node = std::make_shared<FusedNode>(std::move(fusion), inputs, scalars, results);
  for (int i = 0; i < count; ++i) {
    node->outputs.push_back(spec_of(results[i]));
    if ((differentiable >> i & 1) != 0) results[i].impl().edge = {node, i};
  }
}

}  // namespace tessera::compiler
