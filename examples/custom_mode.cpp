// A mode that watches every op and changes one, on any number of ranks: mpirun -n 2 ./custom_mode
#include <tessera/extend.h>

namespace ts = tessera;

namespace {

// Prints each call and its traffic, and runs `relu` wherever the program asks for `tanh`.
class SwapActivation : public ts::Mode {
 public:
  ts::Tensors on_op(ts::Call& call) override {
    ts::println("{}{}", ts::current_caller().is_backward ? "backward: " : "", call);
    // Ops that are called in here go to the modes below, and the gradient follows them.
    if (call.op.name() == "tanh") return {ts::relu(call.tensor("input"))};
    return ts::dispatch(call);
  }

  void on_collective(const Collective& collective) override {
    ts::println("  {} receives {} bytes", ts::current_caller().op, collective.bytes_received);
  }
};

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [] {
    const ts::Mesh mesh({{"x", ts::world_size()}});
    const ts::Tensor x =
        ts::distribute(ts::tensor({-1.0F, 2.0F, 3.0F}), {mesh, {ts::Shard(0)}}).requires_grad_();

    ts::Tensor loss;
    {
      SwapActivation mode;
      const ts::ModeScope scope(mode);
      loss = ts::pow(ts::sum(ts::tanh(x)), 2);
      loss.backward();
    }
    ts::println("the loss is {:.0f}, and its slopes add up to {:.0f}", loss.item<float>(),
                ts::sum(x.grad()).item<float>());
  });
}
