#pragma once

#include "collectives/summaries.h"
#include "src/array/array.h"
#include "src/dispatch/plan.h"

namespace tessera {

// What an op's kernel sees: this rank's arrays, already in the planned layouts.
//
// Inputs have any strides, broadcast ones too. Outputs are allocated and row-major, unless the rule
// orders them like an operand or the op is elementwise. A pending array of a 16-bit tensor is
// usually f32: go by each array's own dtype.
class LocalCall {
 public:
  LocalCall(const Arguments& args, const Plan& plan, ArrayList inputs, ArrayList outputs,
            std::uint64_t lineage)
      : args_(args), plan_(plan), inputs_(inputs), outputs_(outputs), lineage_(lineage) {}

  // A null argument and a `Like` one give an array that converts to false.
  const Array& input(std::string_view name) const;
  const Array& output(int index = 0) const { return *outputs_[index]; }
  ArrayList inputs() const { return inputs_; }
  ArrayList outputs() const { return outputs_; }

  // The global tensors, and where this rank's parts lie in them.
  const TensorSpec& spec(std::string_view name) const { return spec(args_.operand(name)); }
  const TensorSpec& spec(int operand) const { return *plan_.chosen.inputs[operand]; }
  const TensorSpec& output_spec(int index = 0) const { return *plan_.chosen.outputs[index]; }
  const Box& box(std::string_view name) const { return box(args_.operand(name)); }
  const Box& box(int operand) const { return plan_.input_boxes[operand]; }
  const Box& output_box(int index = 0) const { return plan_.output_boxes[index]; }

  // Whether a factor that is summarised in this stage is split between ranks. If so, every rank
  // calls `merge` or `gather` for it exactly once, also with an empty part.
  bool merges(int stage = 0) const { return plan_.chosen.merge_axes[stage] != 0; }
  // See `merge_summaries`. Without a split it returns `summary`.
  Array merge(const Array& summary, const Combine& combine, int stage = 0) const;
  // Every rank's summary, stacked along a new first dimension. Mesh order need not be the order of
  // the shards: `gathered_boxes` tells which part of an operand each one stands for.
  Array gather(const Array& summary, int stage = 0) const;
  std::vector<Box> gathered_boxes(std::string_view name, int stage = 0) const;
  // This rank's position in that stack.
  int gathered_position(int stage = 0) const;

  const Plan& plan() const { return plan_; }
  // What `make` returned the first time that this plan ran, as a `std::shared_ptr<const T>`.
  template <class T, class Make>
  const T& prepared(const Make& make) const {
    if (!plan_.prepared) plan_.prepared = make();
    return *static_cast<const T*>(plan_.prepared.get());
  }

 private:
  std::vector<int> group(int stage) const;

  const Arguments& args_;
  const Plan& plan_;
  ArrayList inputs_;
  ArrayList outputs_;
  std::uint64_t lineage_;
};

}  // namespace tessera
