#include <tessera/extend/local_call.h>

#include <algorithm>

#include "collectives/summaries.h"
#include "src/dispatch/plan.h"

namespace tessera {
namespace {

// Who merges in a stage: the ranks along `axes`, in mesh order.
struct MergeGroup {
  Mesh mesh;
  AxisSet axes;
};

// Where a dimension nests its axes against the mesh's order, a mesh of those alone puts the ranks
// in the order of their parts.
MergeGroup merge_group(const Plan& plan, int stage) {
  const AxisSet merged = plan.chosen.merge_axes[stage];
  for (const Spec& input : plan.chosen.inputs) {
    for (const Split& split : input->layout.splits()) {
      if (std::is_sorted(split.axes.begin(), split.axes.end())) continue;
      AxisSet nested = 0;
      std::vector<std::string> names;
      for (const int axis : split.axes) {
        nested |= AxisSet{1} << axis;
        names.push_back(plan.mesh->axes()[axis].name);
      }
      if ((merged & ~nested) != 0) continue;
      return {plan.mesh->sub(names), ~AxisSet{0} >> (kMaxAxes - names.size())};
    }
  }
  return {*plan.mesh, merged};
}

}  // namespace

const Array& LocalCall::input(std::string_view name) const {
  static const Array none;
  const int operand = args_.operand(name);
  return operand < 0 ? none : *inputs_[operand];
}

void LocalCall::set_output(int index, const Array& result) const {
  require(index >= 0 && index < std::ssize(outputs_), "its kernel sets result {} of {}", index,
          outputs_.size());
  require(result.shape() == output(index).shape(),
          "its kernel gave shape {} for result {}, but its rule declared {}, of which this rank "
          "holds {}",
          result.shape(), index, output_spec(index), output(index).shape());
  copy(output(index), result);
}

const TensorSpec& LocalCall::spec(int operand) const { return *plan_.chosen.inputs[operand]; }
const TensorSpec& LocalCall::output_spec(int index) const { return *plan_.chosen.outputs[index]; }
const Box& LocalCall::box(int operand) const { return plan_.input_boxes[operand]; }
const Box& LocalCall::output_box(int index) const { return plan_.output_boxes[index]; }
bool LocalCall::merges(int stage) const { return plan_.chosen.merge_axes[stage] != 0; }
std::shared_ptr<const void>& LocalCall::kept_by_plan() const { return plan_.prepared; }

Array LocalCall::merge(const Array& summary, const Combine& combine, int stage) const {
  if (!merges(stage)) return summary;
  const MergeGroup among = merge_group(plan_, stage);
  return merge_summaries(among.mesh, among.axes, summary, lineage_, combine);
}

Array LocalCall::gather(const Array& summary, int stage) const {
  if (!merges(stage)) return summary.unsqueeze(0);
  const MergeGroup among = merge_group(plan_, stage);
  return gather_summaries(among.mesh, among.axes, summary, lineage_);
}

std::vector<int> LocalCall::group(int stage) const {
  if (!merges(stage)) return {rank()};
  const auto [mesh, axes] = merge_group(plan_, stage);
  std::vector<std::string> names;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if ((axes >> axis & 1) != 0) names.push_back(mesh.axes()[axis].name);
  }
  return mesh.sub(names).ranks();
}

std::vector<Box> LocalCall::gathered_boxes(std::string_view name, int stage) const {
  std::vector<Box> boxes;
  for (const int member : group(stage)) boxes.push_back(spec(name).box(member));
  return boxes;
}

int LocalCall::gathered_position(int stage) const {
  const std::vector<int> members = group(stage);
  return static_cast<int>(std::find(members.begin(), members.end(), rank()) - members.begin());
}

}  // namespace tessera
