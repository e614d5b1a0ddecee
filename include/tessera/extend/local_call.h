#pragma once

#include <tessera/extend/arguments.h>
#include <tessera/extend/array.h>
#include <tessera/extend/spec.h>

namespace tessera {

struct Plan;

/// What an op's kernel sees: this rank's arrays, already in the planned layouts.
///
/// Inputs have any strides, broadcast ones too. Outputs are allocated and row-major, unless the
/// rule orders them like an operand or the op is elementwise. A pending array of a 16-bit tensor is
/// usually f32: go by each array's own dtype.
class LocalCall {
 public:
  LocalCall(const Arguments& args, const Plan& plan, ArrayList inputs, ArrayList outputs,
            std::uint64_t lineage)
      : args_(args), plan_(plan), inputs_(inputs), outputs_(outputs), lineage_(lineage) {}

  /// A null argument and a `Like` one give an array that converts to false.
  const Array& input(std::string_view name) const;
  /// Where a result goes.
  const Array& output(int index = 0) const { return *outputs_[index]; }
  /// Stores a result that was made elsewhere. Throws unless it has the shape that the rule
  /// declared.
  void set_output(int index, const Array& result) const;
  /// One for each operand, and one for each result.
  ArrayList inputs() const { return inputs_; }
  ArrayList outputs() const { return outputs_; }

  /// The global tensors, and where this rank's parts lie in them.
  const TensorSpec& spec(std::string_view name) const { return spec(args_.operand(name)); }
  const TensorSpec& spec(int operand) const;
  const TensorSpec& output_spec(int index = 0) const;
  const Box& box(std::string_view name) const { return box(args_.operand(name)); }
  const Box& box(int operand) const;
  const Box& output_box(int index = 0) const;

  /// Whether a factor that is summarised in this stage is split between ranks. If so, every rank
  /// calls `merge` or `gather` for it exactly once, also with an empty part.
  bool merges(int stage = 0) const;
  /// The merge of the ranks' contiguous summaries, in one collective and with the same bits on
  /// each. `combine` must be associative. Without a split it returns `summary`.
  Array merge(const Array& summary, const Combine& combine, int stage = 0) const;
  /// Every rank's summary, stacked; among more than 8 ranks that costs more than the rule's price.
  /// Both take one dimension's parts in order. `gathered_boxes` tells which each one stands for.
  Array gather(const Array& summary, int stage = 0) const;
  std::vector<Box> gathered_boxes(std::string_view name, int stage = 0) const;
  /// This rank's position in that stack.
  int gathered_position(int stage = 0) const;

  /// The runtime's view of the plan.
  const Plan& plan() const { return plan_; }
  /// What `make` returned the first time that this plan ran, as a `std::shared_ptr<const T>`.
  template <class T, class Make>
  const T& prepared(const Make& make) const {
    std::shared_ptr<const void>& kept = kept_by_plan();
    if (!kept) kept = make();
    return *static_cast<const T*>(kept.get());
  }

 private:
  std::shared_ptr<const void>& kept_by_plan() const;
  std::vector<int> group(int stage) const;

  const Arguments& args_;
  const Plan& plan_;
  ArrayList inputs_;
  ArrayList outputs_;
  std::uint64_t lineage_;
};

}  // namespace tessera
