// Modes that stop a program at the first op that does wrong.
#include <tessera/autograd.h>
#include <tessera/distribution.h>
#include <tessera/modes.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>

#include <cmath>

#include "collectives/collective.h"
#include "collectives/report.h"
#include "strategies/cost.h"

namespace tessera {
namespace {

// A checker's own work is no part of the program: nobody sees it, and it is not counted.
class Aside {
 public:
  Aside() = default;
  ~Aside() { comm::counted = counted_; }
  Aside(const Aside&) = delete;
  Aside& operator=(const Aside&) = delete;

 private:
  CommStats counted_ = comm_stats();
  DisableModes unseen_;
  NoGrad unrecorded_;
};

bool is_like(const Call& call, int operand) {
  return call.args.parameter_of(operand).type == ParameterType::like;
}

bool is_readable(const Tensor& tensor) { return spec_of(tensor)->is_member(rank()); }

// An explicit move leaves no resolved copy behind, which would change later plans.
bool has_nan(const Tensor& tensor) {
  if (!is_floating(tensor.dtype()) || !is_readable(tensor)) return false;
  const Layout& layout = tensor.layout();
  return any(isnan(layout.pending() ? redistribute(tensor, layout.resolved()) : tensor))
      .item<bool>();
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

// The error that another order of summation may make, relative to the largest term.
double slack_of(DType dtype) { return dtype == f64 ? 1e-9 : dtype == f32 ? 1e-4 : 2e-2; }

template <class T>
void compare(const Tensor& got, const Tensor& want, double slack, std::size_t result,
             const std::string& call) {
  const std::vector<T> sharded = got.to_vector<T>();
  const std::vector<T> whole = want.to_vector<T>();
  for (std::size_t i = 0; i < whole.size(); ++i) {
    const bool agrees = sharded[i] == whole[i] ||
                        std::abs(double(sharded[i]) - double(whole[i])) < slack ||
                        (std::isnan(sharded[i]) && std::isnan(whole[i]));
    require(agrees, "{} is not what one rank computes: element {} of result {} is {}, and there {}",
            call, i, result, sharded[i], whole[i]);
  }
}

}  // namespace

Tensors NanChecker::on_op(Call& call) {
  // A view makes no values, and may be of memory that is still to be filled.
  if (call.args.schema().is_view()) return dispatch(call);
  const std::string text = to_string(call);
  std::string carrier;
  for (int operand = 0; operand < std::ssize(call.operands) && carrier.empty(); ++operand) {
    const Aside aside;
    if (!is_like(call, operand) && has_nan(call.operands[operand]))
      carrier = call.args.parameter_of(operand).name;
  }
  Tensors results = dispatch(call);
  const Aside aside;
  if (std::any_of(results.begin(), results.end(), has_nan)) {
    require(carrier.empty(), "{} passed on a NaN that no op made: '{}' came with it", text,
            carrier);
    fail("{} made a NaN", text);
  }
  return results;
}

Tensors Shadow::on_op(Call& call) {
  const auto is_on_mesh = [](const Tensor& tensor) { return tensor.layout().has_mesh(); };
  if (call.op.name() == "redistribute" ||
      std::none_of(call.operands.begin(), call.operands.end(), is_on_mesh) ||
      !std::all_of(call.operands.begin(), call.operands.end(), is_readable)) {
    return dispatch(call);
  }
  const std::string text = to_string(call);
  Call plain = call;
  plain.out.clear();
  double largest_input = 0;
  for (int operand = 0; operand < std::ssize(plain.operands); ++operand) {
    const Aside aside;
    Tensor& tensor = plain.operands[operand];
    const bool has_values = !is_like(call, operand);
    tensor = has_values ? full_tensor(tensor)
                        : like(make_spec(tensor.shape(), tensor.dtype(), {}, tensor.device()));
    if (has_values && is_floating(tensor.dtype()))
      largest_input = std::max(largest_input, largest_finite(tensor.to_vector<double>()));
  }
  Tensors results = dispatch(call);

  const Aside aside;
  const Tensors expected = dispatch(plain);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor got = full_tensor(results[i]);
    const Tensor want = expected[i].to(got.dtype());
    require(got.shape() == want.shape(), "{} gave shape {}, but on one rank {}", text, got.shape(),
            want.shape());
    if (!is_floating(got.dtype())) {
      compare<std::int64_t>(got, want, 0, i, text);
      continue;
    }
    const double scale = std::max(largest_input, largest_finite(want.to_vector<double>()));
    compare<double>(
        got, want, scale * std::max(slack_of(got.dtype()), slack_of(expected[i].dtype())), i, text);
  }
  return results;
}

void RedistributionGuard::on_collective(const Collective& collective) {
  if (asks_to_move(current_caller())) return;
  for (const Moved& moved : collective.tensors) {
    const std::int64_t bytes = estimate_redistribution(*moved.from, *moved.to).bytes_received;
    require(bytes <= most_bytes_,
            "moving {} to {} would have a rank receive {} bytes, and the guard allows {}: if that "
            "is meant, call `redistribute` first",
            *moved.from, moved.to->layout, bytes, most_bytes_);
  }
}

}  // namespace tessera
