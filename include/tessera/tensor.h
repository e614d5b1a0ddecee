#pragma once

#include <tessera/call_site.h>
#include <tessera/device.h>
#include <tessera/dtype.h>
#include <tessera/error.h>
#include <tessera/layout.h>
#include <tessera/shape.h>

#include <iosfwd>
#include <memory>
#include <vector>

namespace tessera {

struct TensorImpl;

/// Options of `backward` and `grad`.
struct BackwardOptions {
  /// Keeps what the forward pass saved, for another backward pass.
  bool retain_graph = false;
  /// Records the backward pass too, so that gradients can be differentiated. It retains the graph.
  bool create_graph = false;
  /// Gradients are reduced together once they fill this many bytes on a rank. 0 stands for 1 MiB on
  /// CPUs and 16 MiB on GPUs.
  std::int64_t bucket_bytes = 0;
};

/// A handle to one tensor, which may span many ranks. Copies of a handle share the tensor, and
/// `const` applies to the handle alone. Without a mesh a tensor is plain.
///
/// All members of a tensor's mesh make the same calls on it, in the same order.
class Tensor {
 public:
  /// No tensor: an optional argument that is left out, or a gradient that does not exist.
  Tensor() = default;
  explicit Tensor(std::shared_ptr<TensorImpl> impl) : impl_(std::move(impl)) {}

  /// False for a default-made handle, on which every other call throws.
  bool defined() const { return impl_ != nullptr; }

  /// The global shape.
  const Shape& shape() const;
  /// The global size of one dimension; negative ones count from the back.
  std::int64_t size(int dim) const;
  /// The number of dimensions.
  int dim() const { return shape().rank(); }
  /// The number of elements over all ranks.
  std::int64_t numel() const { return shape().numel(); }
  /// The type of the elements.
  DType dtype() const;
  /// Where the elements live.
  Device device() const;
  /// How the tensor lies on its mesh.
  const Layout& layout() const;
  /// Throws for a plain tensor.
  const Mesh& mesh() const { return layout().mesh(); }
  /// Where this rank's part starts in the global tensor.
  Dims local_offsets() const;
  /// The shape of this rank's part.
  Shape local_shape() const;
  /// Whether the tensor would be row-major without gaps on one rank.
  bool is_contiguous() const;

  /// The only element, converted to `T`. A collective unless the tensor is replicated.
  template <Element T>
  T item(CallSite site = CallSite::here()) const {
    require(numel() == 1, "item: expected one element, got shape {} ({})", shape(), site);
    T value{};
    read(&value, dtype_of<T>(), {"item", site});
    return value;
  }

  /// All elements in row-major order, converted to `T`. A collective unless the tensor is
  /// replicated.
  template <Element T>
  std::vector<T> to_vector(CallSite site = CallSite::here()) const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, char, T>> values(numel());
    read(values.data(), dtype_of<T>(), {"to_vector", site});
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  /// Converted to `dtype`; this very tensor if it has that dtype.
  Tensor to(DType dtype, CallSite site = CallSite::here()) const;
  /// On `device`, with the same placements; this very tensor if it is there. Gradients flow back.
  Tensor to(Device device, CallSite site = CallSite::here()) const;
  /// A copy with its own memory.
  Tensor clone(CallSite site = CallSite::here()) const;
  /// The same memory, without the history.
  Tensor detach() const;

  /// Overwrites this tensor with `source`, broadcast and converted. The layout stays.
  Tensor copy_(const Tensor& source, CallSite site = CallSite::here()) const;
  /// Overwrites every element with `value`.
  Tensor fill_(Scalar value, CallSite site = CallSite::here()) const;
  /// Overwrites every element with zero.
  Tensor zero_(CallSite site = CallSite::here()) const { return fill_(0, site); }

  /// Whether ops on this tensor are recorded for `backward`.
  bool requires_grad() const;
  /// Makes a floating tensor without history a parameter, or stops it being one.
  Tensor requires_grad_(bool required = true) const;
  /// Adds the gradient of this tensor to the `grad()` of the parameters that it depends on, and
  /// frees what was saved for that. `seed` may be left out for a tensor of one element.
  void backward(const Tensor& seed = {}, const BackwardOptions& options = {},
                CallSite site = CallSite::here()) const;
  /// The same without a seed: `loss.backward({.retain_graph = true})`.
  void backward(const BackwardOptions& options, CallSite site = CallSite::here()) const {
    backward({}, options, site);
  }
  /// A parameter's gradient, in the parameter's layout. Undefined until `backward` reaches it.
  /// A collective if `AccumulateGradients` has left local sums.
  Tensor grad() const;
  /// Replaces a parameter's gradient. `{}` drops it.
  void set_grad(const Tensor& gradient) const;

  /// The runtime's view of the tensor.
  TensorImpl& impl() const {
    if (impl_ == nullptr) [[unlikely]]
      fail("this tensor is undefined");
    return *impl_;
  }
  /// Whether no other handle to this tensor exists.
  bool is_only_handle() const { return impl_.use_count() == 1; }
  /// A reference that does not keep the tensor alive.
  std::weak_ptr<TensorImpl> weak_handle() const { return impl_; }

 private:
  struct Reader {
    const char* name;
    CallSite site;
  };
  void read(void* elements, DType dtype, Reader reader) const;

  std::shared_ptr<TensorImpl> impl_;
};

/// The dtype, shape and placements, then the values; of a large tensor, only the edges.
/// A collective unless the tensor is replicated.
std::string to_string(const Tensor& tensor);

/// Writes `to_string(tensor)`.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Tensor);
