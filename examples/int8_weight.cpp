// A wrapper tensor: a weight that is stored and moved as int8, and stands as f32 in any op.
// On any number of ranks: mpirun -n 4 ./int8_weight
#include <tessera/extend.h>

namespace ts = tessera;

namespace {

// `values * scales`: a matrix of int8, and a column with one f32 for each of its rows.
class Int8Weight : public ts::Wrapper {
 public:
  Int8Weight(ts::Tensor values, ts::Tensor scales)
      : values_(std::move(values)), scales_(std::move(scales)) {}

  Outer outer() const override { return {values_.shape(), scales_.dtype(), values_.layout()}; }
  std::vector<ts::Tensor> flatten() const override { return {values_, scales_}; }
  std::shared_ptr<Wrapper> unflatten(std::vector<ts::Tensor> inner) const override {
    return std::make_shared<Int8Weight>(inner[0], inner[1]);
  }
  ts::Tensor materialize() const override { return values_ * scales_; }

  ts::Tensors on_op(ts::Call& call) const override {
    if (call.op.name() == "redistribute") return {moved(call.tensor("like").layout())};
    if (call.op.name() == "linear" && ts::wrapper_of(call.tensor("weight")) == this) {
      call.operands[call.args.operand("weight")] = moved(layout_to_meet(call.tensor("input")));
    }
    // Every op then gets this rank's part as f32.
    return Wrapper::on_op(call);
  }

 private:
  // The scales follow the rows.
  ts::Tensor moved(const ts::Layout& layout) const {
    ts::Layout of_scales = layout;
    for (int axis = 0; axis < layout.mesh().ndim(); ++axis) {
      if (layout.placements()[axis] != ts::Shard(0))
        of_scales = of_scales.with(axis, ts::Replicate());
    }
    return ts::wrap(
        unflatten({ts::redistribute(values_, layout), ts::redistribute(scales_, of_scales)}));
  }

  // An axis that splits the batch needs the whole weight, which is best gathered while it is int8.
  ts::Layout layout_to_meet(const ts::Tensor& input) const {
    ts::Layout layout = values_.layout();
    for (const ts::Split& split : input.layout().splits()) {
      if (split.dim == input.dim() - 1) continue;
      for (const int axis : split.axes) layout = layout.with(axis, ts::Replicate());
    }
    return layout;
  }

  ts::Tensor values_;
  ts::Tensor scales_;
};

ts::Tensor quantize(const ts::Tensor& weight) {
  const ts::Tensor greatest = ts::amax(ts::abs(weight), 1, {.keepdim = true});
  const ts::Tensor scales = ts::clamp(greatest / 127, {.min = 1e-30});
  return ts::wrap(std::make_shared<Int8Weight>(ts::round(weight / scales).to(ts::i8), scales));
}

template <class Work>
std::int64_t bytes_received(const Work& work) {
  const ts::CommStats before = ts::comm_stats();
  work();
  return (ts::comm_stats() - before).bytes_received;
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [] {
    const ts::Mesh mesh({{"dp", ts::world_size()}});
    const ts::Layout by_rows(mesh, {ts::Shard(0)}), whole = ts::Layout::replicated(mesh);
    const ts::Tensor weight = ts::randn({256, 512}, by_rows);
    const ts::Tensor small = quantize(weight);

    ts::println("gathering takes {} bytes as f32, and {} as int8",
                bytes_received([&] { ts::redistribute(weight, whole); }),
                bytes_received([&] { ts::redistribute(small, whole); }));

    const ts::Tensor batch = ts::randn({64, 512}, by_rows);
    ts::Tensor output;
    const std::int64_t bytes = bytes_received([&] { output = ts::linear(batch, small); });
    const ts::Tensor exact = ts::linear(batch, weight);
    const float error = (ts::vector_norm(output - exact) / ts::vector_norm(exact)).item<float>();
    ts::println("linear takes {} bytes, and is off by {:.1f}%", bytes, 100 * error);
  });
}
