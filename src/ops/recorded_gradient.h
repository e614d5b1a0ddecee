#pragma once

#include <tessera/extend/backward.h>

// For a higher derivative, a gradient that is usually one fused kernel is composed of ops instead.
namespace tessera {

// Whether the gradient that this thread is running is being recorded.
bool is_gradient_recorded();

// Sets the gradients of `operands` by differentiating `formula`, which gives the op's results from
// the values of those operands, in ordinary ops. Null operands are undefined.
void differentiate_formula(Backward& node, std::initializer_list<std::string_view> operands,
                           const std::function<Tensors(const Tensors&)>& formula);

}  // namespace tessera
