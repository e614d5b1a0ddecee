#include <tessera/modes.h>

#include "strategies/catalog.h"

namespace tessera {
namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

}  // namespace

Autocast::Autocast(DType dtype) : dtype_(dtype) {
  require(dtype == bf16 || dtype == f16, "Autocast: expected bf16 or f16, got {}", dtype);
}

Tensors Autocast::on_op(Call& call) {
  const std::string& family = call.op.declaration().family;
  const bool lowers = is_among(family, {"matmul", "attention"}) || call.op.name() == "conv2d";
  const bool raises = is_among(family, {"softmax", "losses", "normalization", "norms", "moments"});
  // A gradient's ops already have the dtypes that the forward pass chose.
  if ((!lowers && !raises) || current_caller().is_backward) return dispatch(call);
  for (int operand = 0; operand < std::ssize(call.operands); ++operand) {
    Tensor& tensor = call.operands[operand];
    if (!is_floating(tensor.dtype()) || tensor.dtype() == f64 ||
        call.args.parameter_of(operand).is_written)
      continue;
    tensor = tensor.to(lowers ? dtype_ : f32);
  }
  return dispatch(call);
}

}  // namespace tessera
