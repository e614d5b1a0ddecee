#pragma once

#include <tessera/extend/local_call.h>
#include <tessera/extend/op.h>

#include "src/dispatch/plan.h"
#include "src/dispatch/recording.h"
#include "src/dispatch/streams.h"
#include "src/dispatch/tensor_impl.h"

// What keeps a view and its base in step.
namespace tessera {

// One view op, which can be taken again from another tensor.
struct ViewStep {
  const Op* op;
  std::shared_ptr<const Arguments> args;
  int output;

  Tensor replay(const Tensor& base) const;
};

struct ViewOrigin {
  enum class Link : std::uint8_t {
    alias,     // It shares its parent's memory.
    moved,     // It would on one rank, but data had to move. It is taken again after a write.
    snapshot,  // Strides allow no view on one rank either.
  };

  ViewStep step;
  Link link;
  Spec parent_spec;
  Tensor parent = {};  // Undefined for a snapshot.
  // The memory of the first tensor in the chain, and its version when this view was up to date.
  const Storage* source = nullptr;
  std::uint64_t version = 0;
  bool carries_history = false;
  int parent_generation = 0;

  // The parent as it was when this view was taken, before any change of its shape in place.
  const Tensor& base() const;
};

// What result `index` of a view op would be on one rank, without data. Nothing if the strides of
// `base` allow no view.
std::optional<Array> view_on_one_rank(const Call& call, const TensorImpl& base, const Shape& shape,
                                      int index);

// The results of a view op, whose one input is `input` under the plan's layout.
Tensors make_views(const Call& call, const Plan& plan, const Array& input, std::uint64_t lineage);

// Runs a view op whose `out` is its own argument, which becomes a view of what it was.
void change_shape_in_place(const Call& call);

void catch_up(TensorImpl& view);

// What a wrapper stands for; any other tensor as it is.
Tensor unwrapped(Tensor tensor);

// The tensor, with the values and the history that writes to its base have given it since.
inline TensorImpl& up_to_date(const Tensor& tensor) {
  TensorImpl& impl = tensor.impl();
  if (impl.promise.by != nullptr) [[unlikely]]
    impl.promise.by->run("a value was needed");
  require(
      !impl.wrapper,
      "this cannot be done to a wrapper tensor: use its inner tensors, or what it materializes as");
  if (impl.view && impl.view->parent.defined() &&
      impl.view->version != impl.view->source->version) {
    catch_up(impl);
  }
  return impl;
}

// The same, and ready for kernels that this thread calls, whichever stream has made its values.
inline TensorImpl& current(const Tensor& tensor) {
  TensorImpl& impl = up_to_date(tensor);
  before_reading(impl.local);
  return impl;
}

// The origin of the nearest copy between a tensor and its base, or null if they share memory.
const ViewOrigin* copy_in_chain(const TensorImpl& tensor);

}  // namespace tessera
