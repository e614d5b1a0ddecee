#pragma once

#include <tessera/arguments.h>
#include <tessera/extend/arguments.h>
#include <tessera/extend/array.h>
#include <tessera/extend/spec.h>

#include <atomic>
#include <functional>
#include <span>

namespace tessera {

class Backward;
class LocalCall;
class Op;
struct Declaration;

/// One call on its way down.
struct Call {
  /// A call that has no arguments yet.
  explicit Call(const Op& op);

  /// Adds the next argument. An undefined tensor and an empty optional are null. An `Out` may stand
  /// anywhere, and is not an argument.
  void add(const Tensor& tensor);
  void add(const TensorArg& tensor);
  void add(Operand operand);
  void add(const TensorListArg& tensors);
  void add(const std::vector<Tensor>& tensors) { add(std::span(tensors)); }
  void add(std::span<const Tensor> tensors);
  void add(const Out& destination) { out = destination.tensors; }
  void add(std::nullopt_t /*null*/) { args.add_null(); }
  void add(Scalar number) { args.add_number(number); }
  void add(std::span<const Scalar> numbers) { args.add_numbers(numbers); }
  void add(DType dtype) { args.add_dtype(dtype); }
  void add(const Dims& integers) { args.add_integers(integers); }
  void add(const DimsArg& dims) { add(dims.dims); }
  void add(std::string_view text) { args.add_text(text); }
  void add(std::shared_ptr<const Body> body) { args.add_body(std::move(body)); }
  template <class T>
  requires std::is_arithmetic_v<T>
  void add(T number) { add(Scalar(number)); }
  template <class T>
  void add(const std::optional<T>& value) {
    value ? add(*value) : add(std::nullopt);
  }

  /// The tensor argument of that name; undefined for null or a number.
  Tensor tensor(std::string_view name) const;
  /// The list of that name.
  std::vector<Tensor> tensors(std::string_view name) const;

  const Op& op;
  Arguments args;
  /// The tensors among the arguments, in order.
  Tensors operands;
  /// Where the results are to be stored; empty for new ones.
  decltype(Out::tensors) out;
  CallSite site;
};

/// `add(f32[4]:S0, 2, alpha=1)`, without reading any tensor.
std::string to_string(const Call& call);

/// Runs a call through the modes that are active, and returns its results without the `Saved` ones.
Tensors dispatch(Call& call);

/// A tensor without values, for a `Like` parameter.
Tensor like(Spec spec);

/// A tensor's shape, dtype, device and layout.
const Spec& spec_of(const Tensor& tensor);

/// The strides that a tensor would have on one rank.
Dims strides_of(const Tensor& tensor);

/// Whether a write to one can change the other.
bool shares_memory(const Tensor& a, const Tensor& b);

/// How many writes there have been to a tensor's memory, through any of its views.
std::uint64_t version_of(const Tensor& tensor);

/// What a view sees. It runs on this rank's part, and again on the whole tensor's strides alone.
struct ViewCall {
  const Array& input;
  const Shape& whole;  ///< The input's global shape.
  const Box& input_box;
  const Box& output_box;
  int output;
};

/// The half of an op that runs. `strategies/<family>` holds the other.
struct Implementation {
  /// Fills this rank's part of the outputs. Every member of the mesh runs it, also with empty
  /// parts.
  std::function<void(const Arguments&, LocalCall&)> kernel = {};
  /// For a view, in place of that: one result's array, or nothing if the strides allow none. The
  /// kernel then makes a copy, as it does where the view's rule `reduces`.
  std::optional<Array> (*view)(const Arguments&, const ViewCall&) = nullptr;
  /// For an op without a rule, in place of all else: calls other ops.
  Tensors (*composite)(const Call&) = nullptr;

  /// Written with ordinary ops on global tensors. Without one the results have no gradient.
  std::function<void(const Arguments&, Backward&)> gradient = {};
  /// The arguments and results that it reads, by name,
  std::vector<std::string_view> saves = {};
  /// or decided call by call.
  std::function<bool(const Backward&, int operand)> saves_operand = {};
  /// The gradient only moves elements, so pending sums may pass through it to be reduced once.
  bool gradient_passes_pending = false;

  /// Each element of an output depends on the inputs at that position alone, so the kernel can
  /// write straight to an `out` tensor with any strides.
  bool is_elementwise = false;
  /// `name_(input, ...)` exists, and stores the result in `input`.
  bool has_in_place_form = false;
};

/// An entry of the registry.
class Op {
 public:
  Op(std::string_view name, Implementation implementation)
      : implementation(std::move(implementation)), name_(name) {}

  /// Calls it with arguments in the schema's order, and returns all results or the first. Those
  /// that are left off the end take their defaults.
  template <class... Args>
  Tensors all(Args&&... args) const {
    Call call(*this);
    (call.add(std::forward<Args>(args)), ...);
    return dispatch(call);
  }
  template <class... Args>
  Tensor operator()(Args&&... args) const {
    return std::move(all(std::forward<Args>(args)...)[0]);
  }

  /// With its namespace.
  std::string_view name() const { return name_; }
  /// Its parameters and results.
  const Schema& schema() const;
  /// The schemas of the ways to call it: as declared, with `out`, and in place.
  std::vector<std::string> forms() const;
  /// The runtime's view of its rule.
  const Declaration& declaration() const;

  const Implementation implementation;

 private:
  std::string name_;
  /// Found on first use, since the two halves load in any order.
  mutable std::atomic<const Declaration*> declaration_ = nullptr;
};

/// Called while the library loads: `const Op& kSoftmax = implement("softmax", {.kernel = ...});`
const Op& implement(std::string_view name, Implementation implementation);

/// Throws, naming the nearest op, if there is none.
const Op& find_op(std::string_view name);

/// Every op that users may call, in order of name.
std::vector<const Op*> all_ops();

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Call);
