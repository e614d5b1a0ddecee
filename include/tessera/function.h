#pragma once

#include <tessera/arguments.h>

#include <array>
#include <functional>
#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

/// Functions with a gradient of your own, written with ordinary ops on global tensors. A step that
/// needs a kernel or a sharding rule of its own is a custom op instead.
namespace tessera {

namespace detail {
struct SavedState;
}

/// A tensor that a function's `forward` keeps for its `backward`.
class Saved {
 public:
  Saved() = default;
  /// Keeps the values that `tensor` has now. It may be undefined.
  Saved(const Tensor& tensor);  // NOLINT(google-explicit-constructor)

  /// Throws if the tensor has been written to since.
  Tensor get() const;

 private:
  std::shared_ptr<detail::SavedState> state_;
};

namespace detail {

struct FunctionCall {
  std::string_view name;
  CallSite site;
  bool is_twice_differentiable;
  std::vector<Tensor> inputs;
  std::function<std::vector<Tensor>()> forward;
  std::function<std::vector<Tensor>(const std::vector<Tensor>&)> backward;
};

std::vector<Tensor> apply_function(FunctionCall call);

template <class T>
inline constexpr bool is_tensor = std::is_same_v<std::remove_cvref_t<T>, Tensor>;

inline std::array<Tensor, 1> as_array(Tensor tensor) { return {std::move(tensor)}; }
template <std::size_t N>
std::array<Tensor, N> as_array(std::array<Tensor, N> tensors) {
  return tensors;
}

template <std::size_t N>
std::array<Tensor, N> first_of(const std::vector<Tensor>& tensors) {
  std::array<Tensor, N> fixed;
  std::copy_n(tensors.begin(), N, fixed.begin());
  return fixed;
}

}  // namespace detail

/// Makes a `Function`, returns its `forward(first, rest...)`, and keeps it for the backward pass.
///
///     struct Cube {
///       static constexpr std::string_view name = "cube";
///       ts::Saved x;
///       ts::Tensor forward(const ts::Tensor& input) { x = input; return input * input * input; }
///       ts::Tensor backward(const ts::Tensor& grad) { return 3 * x.get() * x.get() * grad; }
///     };
///
/// `forward` runs under `NoGrad`, and returns a `Tensor` or a `std::array` of them. `backward`
/// takes a gradient for each, and returns in the same way one for each `Tensor` argument; an
/// undefined one is zero. A function whose `backward` reads only its arguments and saved inputs and
/// results may declare `static constexpr bool twice_differentiable = true`.
template <class Function, class... Rest>
auto apply_function(TensorArg first, Rest&&... rest) {
  using Result =
      decltype(std::declval<Function&>().forward(first.tensor, std::forward<Rest>(rest)...));
  constexpr std::size_t kResults = std::tuple_size_v<decltype(detail::as_array(Result()))>;
  constexpr std::size_t kInputs = (std::size_t{1} + ... + detail::is_tensor<Rest>);

  const auto function = std::make_shared<Function>();
  detail::FunctionCall call{Function::name, first.site, false, {first.tensor}, {}, {}};
  if constexpr (requires { Function::twice_differentiable; })
    call.is_twice_differentiable = Function::twice_differentiable;
  [[maybe_unused]] const auto note = [&](const auto& argument) {
    if constexpr (detail::is_tensor<decltype(argument)>) call.inputs.push_back(argument);
  };
  (note(rest), ...);
  call.forward = [&] {
    const auto results =
        detail::as_array(function->forward(first.tensor, std::forward<Rest>(rest)...));
    return std::vector<Tensor>(results.begin(), results.end());
  };
  call.backward = [function](const std::vector<Tensor>& arrived) {
    const auto gradients = detail::as_array(
        std::apply([&](const auto&... each) { return function->backward(each...); },
                   detail::first_of<kResults>(arrived)));
    static_assert(std::tuple_size_v<decltype(gradients)> == kInputs,
                  "`backward` must return one gradient for each Tensor argument of `forward`");
    return std::vector<Tensor>(gradients.begin(), gradients.end());
  };
  const std::vector<Tensor> results = detail::apply_function(std::move(call));
  if constexpr (detail::is_tensor<Result>) {
    return results[0];
  } else {
    return detail::first_of<kResults>(results);
  }
}

}  // namespace tessera
