#pragma once

#include <tessera/extend/op.h>

namespace tessera {

/// A float passes if `|got - want| <= atol + rtol * |want|`. By default both suit its dtype.
struct CheckOptions {
  std::optional<double> rtol = {};
  std::optional<double> atol = {};
};

/// `check_op` for a call that has been put together, with tolerances of one's own.
void check_call(const Mesh& mesh, const Call& call, const CheckOptions& options = {});

/// Checks an op's rule and gradient on one small example, given as the op's arguments. All ranks
/// call it alike, with a mesh of them all.
///
/// The op runs under many layouts, in each way that its rule allows, and must give what it gives on
/// plain tensors on the example's device. Its gradient must also agree with finite differences, for
/// the tensors that require one, or else for all floating ones. A custom op sees only the example's
/// dtypes. Throws on every rank, naming the first difference and the layouts that led to it.
template <class... Args>
void check_op(const Mesh& mesh, const Op& op, Args&&... args) {
  Call call(op);
  (call.add(std::forward<Args>(args)), ...);
  check_call(mesh, call);
}

}  // namespace tessera
